from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from kernels.gpu_check.agreement import assert_drawn_from
from tests.ddtree.step.toy_decoding import (
    EOS,
    MODEL,
    VOCAB,
    PenaltyLedger,
    Request,
    Sampling,
    plain_logits,
    prefill,
    step,
    tree_step,
)
from tests.support.tree_step import compat


@pytest.fixture
def ledger():
    torch.manual_seed(0)
    return PenaltyLedger(16, VOCAB, "cpu")


def assert_steps_equal_plain_decoding(ledger, requests, steps, budget=12):
    """Returns how many steps left the chain."""
    off_chain = 0
    for _ in range(steps):
        starts = [len(request.output_ids) for request in requests]
        accepted, logits = tree_step(ledger, requests, budget)
        logprobs = step.path_logprobs(logits, accepted)
        chosen = step.token_logprobs(logprobs, accepted)
        off_chain += int(accepted.off_chain.sum())
        for row, (request, start) in enumerate(zip(requests, starts, strict=True)):
            for place, token in enumerate(request.output_ids[start:]):
                expected = plain_logits(request, request.output_ids[: start + place]).log_softmax(0)
                assert token == expected.argmax()
                assert_close(logprobs[row, place], expected.nan_to_num())
                assert_close(chosen[row, place], expected[token])
    return off_chain


def test_penalties_and_bias_follow_each_nodes_own_path(ledger):
    eager_to_stop = torch.tensor([0.0, 0, 0, 0, 9, 9])
    requests = [
        Request(7),
        Request(3, frequency_penalty=0.7),
        Request(1, presence_penalty=1.9),
        Request(9, repetition_penalty=1.8),
        Request(2, frequency_penalty=-0.3, presence_penalty=1.0, repetition_penalty=0.6),
        Request(4, repetition_penalty=2.0, bias=torch.linspace(-2, 2, VOCAB)),
        *(Request(n + 8, min_new_tokens=n, stop_token_ids={4}, bias=eager_to_stop) for n in (3, 4)),
    ]
    prefill(ledger, requests)
    assert assert_steps_equal_plain_decoding(ledger, requests, steps=5) > 5
    assert [token >= 4 for token in requests[-1].output_ids[:5]] == [False] * 4 + [True]


def test_a_retracted_request_resumes_with_its_history_and_leaves_none_behind(ledger):
    first, second = Request(1, frequency_penalty=0.9), Request(2, presence_penalty=1.5)
    prefill(ledger, [first, second])
    tree_step(ledger, [first, second], 4)
    first.req_pool_idx = None
    newcomers = [Request(1), Request(3, repetition_penalty=1.7)]
    prefill(ledger, newcomers)
    first.req_pool_idx = 4
    ledger.admit([first])  # The first chunk of its prefill, which samples nothing.
    prefill(ledger, [first])
    assert_steps_equal_plain_decoding(ledger, [first, second, *newcomers], steps=2, budget=4)


def test_finished_requests_give_their_tables_back(ledger):
    for slot in range(10):
        request = Request(slot, min_new_tokens=1)
        ledger.admit([request])
        assert len(ledger.rows(torch.tensor([slot])).counts) == 1
        request.done = True
        assert ledger.rows(torch.tensor([slot])) is None


def test_newer_releases_keep_the_slot_apart_and_ban_the_models_end_tokens(ledger):
    request = SimpleNamespace(
        kv=SimpleNamespace(req_pool_idx=3),
        sampling_params=Request(None, min_new_tokens=2, stop_token_ids={0, VOCAB + 7}),
        tokenizer=Request.tokenizer,
        eos_token_ids={2},
        output_ids=[],
        finished=lambda: False,
    )
    ledger.admit([request])
    assert ledger.rows(torch.tensor([3])).stops[0].nonzero().flatten().tolist() == [0, 2, EOS]


@pytest.mark.slow
def test_sampled_text_has_the_distribution_of_plain_decoding_beside_greedy_requests(ledger):
    count, temperature = 3000, 1.5
    requests = [Request(0, output_ids=[0]) for _ in range(count + 1)]
    sampling = Sampling(
        temperatures=torch.tensor([[1.0]] + [[temperature]] * count),
        top_ks=torch.tensor([1] + [4] * count),
        top_ps=torch.ones(count + 1),
        min_ps=torch.zeros(count + 1),
    )
    accepted, logits = tree_step(ledger, requests, 4, sampling)
    assert accepted.off_chain.sum() > count / 10
    plain = (MODEL / temperature).log_softmax(1)
    assert_close(step.path_logprobs(logits, accepted, sampling)[1, 0], plain[0])
    tree_step(ledger, requests, 1, sampling)

    kept = plain.exp() * (plain >= plain.topk(4).values[:, -1:])
    kept /= kept.sum(1, keepdim=True)
    pairs = torch.tensor([r.output_ids[1] * VOCAB + r.output_ids[2] for r in requests[1:]])
    assert_drawn_from(pairs, (kept[0, :, None] * kept).flatten())
    greedy = requests[0].output_ids
    assert greedy[1:] == MODEL.argmax(1)[greedy[:-1]].tolist()


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("variant", ["fields", "facts"])
def test_sampling_settings_are_read_from_either_form_of_batch_info(variant, greedy):
    info = SimpleNamespace(temperatures=1, top_ks=2, top_ps=3, min_ps=4)
    if variant == "facts":
        facts = SimpleNamespace(all_greedy=greedy, truncates=True, need_min_p=False)
        vars(info).update(facts=facts, sampling_seeds=5)
    else:
        vars(info).update(is_all_greedy=greedy, sampling_seed=5, need_min_p_sampling=False)
        vars(info).update(need_top_k_sampling=False, need_top_p_sampling=True)
    expected = None if greedy else Sampling(1, 2, 3, 4, 5, 6, True, False)
    assert compat("sampling_info", variant).sampling_of(info, 6) == expected
