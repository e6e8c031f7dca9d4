"""Runs inside a patched release: the tree step against that release's own sampling code."""

import copy
import json
import sys
from types import SimpleNamespace

import torch
from sglang.srt.layers import sampler
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.ddtree import sampling as ddtree_sampling
from sglang.srt.speculative.ddtree import step
from sglang.srt.speculative.ddtree.kernels.penalties import penalize

VOCAB, BUDGET = 8, 9
WIDTH = BUDGET + 1


class Batch:
    device = "cpu"

    def __init__(self, request):
        self.reqs = [request]


def make_request(slot, **params):
    return SimpleNamespace(
        req_pool_idx=slot,
        kv=SimpleNamespace(req_pool_idx=slot),
        penalty_index=None,
        sampling_params=SamplingParams(**params),
        tokenizer=SimpleNamespace(eos_token_id=7, additional_stop_token_ids={6}),
        eos_token_ids={5},
        output_ids=[1, 2, 1],
        finished=lambda: False,
    )


def penalize_plainly(request, path, logits):
    """What plain decoding does to `logits` [1, V] once it has also output `path`."""
    from sglang.srt.sampling import penaltylib

    request = copy.copy(request)
    request.output_ids = request.output_ids + path
    batch, kinds = Batch(request), ("Frequency", "Presence", "Repetition", "MinNewTokens")
    penalizers = {getattr(penaltylib, f"Batched{kind}Penalizer") for kind in kinds}
    orchestrator = penaltylib.BatchedPenalizerOrchestrator(VOCAB, batch, penalizers)
    for token in request.output_ids:
        orchestrator.cumulate_output_tokens(torch.tensor([token]))
    orchestrator.apply(logits, repeat=1)
    return logits


def compare_penalties(tree):
    from sglang.srt.speculative.ddtree.penalties import PenaltyLedger

    requests = [
        make_request(0, frequency_penalty=0.6, presence_penalty=-0.4, repetition_penalty=1.7),
        make_request(1, min_new_tokens=6, stop_token_ids=[4]),
    ]
    ledger = PenaltyLedger(2, VOCAB, "cpu")
    ledger.admit(requests)
    logits = torch.randn(2 * WIDTH, VOCAB)
    expected = logits.clone().view(2, WIDTH, 1, VOCAB)
    penalize(logits, tree, ledger.rows(torch.arange(2)))
    for row, request in enumerate(requests):
        paths = {-1: []}
        for node, parent in enumerate(tree.parents[row].tolist()):
            paths[node] = [*paths[parent], int(tree.token_ids[row, node])]
            penalize_plainly(request, paths[node], expected[row, node])
    torch.testing.assert_close(logits, expected.view(-1, VOCAB))
    return len(logits)


def compare_seeded_draws(tree, truncates):
    temperatures, seeds = torch.tensor([[0.8], [2.0]]), torch.tensor([11, 12])
    limits = torch.tensor([3, 6], dtype=torch.int32), torch.tensor([1.0, 0.9]), torch.zeros(2)
    logits, positions = torch.randn(2 * WIDTH, VOCAB), tree.depths.flatten() + 20
    drawn = ddtree_sampling.Sampling(temperatures, *limits, seeds, positions, truncates).draw(
        logits
    )
    for node in range(WIDTH):
        probs = (logits[node::WIDTH] / temperatures).softmax(1)
        where = seeds, positions[node::WIDTH].contiguous()
        if truncates:
            plain = sampler.top_k_top_p_min_p_sampling_from_probs_torch(
                probs, *limits, False, *where
            )
        else:
            plain = sampler.sampling_from_probs_torch(probs, *where)
        assert drawn[node::WIDTH].tolist() == plain.tolist()
    return int((drawn != logits.argmax(1)).sum())


if __name__ == "__main__":
    torch.manual_seed(0)
    ddtree_sampling.SEEDED_LOGITS = 7 * VOCAB  # Slices that end inside a request.
    trees = step.tree_from_logits(3 * torch.randn(2, 3, VOCAB), torch.tensor([2, 3]), BUDGET)
    not_greedy = [compare_seeded_draws(trees, truncates) for truncates in (False, True)]
    penalized = compare_penalties(trees) if "penalties" in sys.argv else 0
    print(json.dumps({"penalized": penalized, "not_greedy": not_greedy}))
