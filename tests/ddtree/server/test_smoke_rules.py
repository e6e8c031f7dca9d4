"""What the smoke test passes and fails."""

from types import SimpleNamespace

import pytest

from patches.ddtree.smoke import chat, models, production, server_flags
from patches.ddtree.smoke.replies import (
    BFLOAT16,
    FLOAT32,
    Verdict,
    judge,
    judge_sampled,
    tolerance_for,
)
from patches.ddtree.smoke.smoke import conclude
from patchkit.errors import BadInput
from patchkit.launch.smoke import Launch, SmokeFailed
from patchkit.remote.sglang.runtime import Runtime
from tests.support.launch import stock_tree


def reply(tokens, shift=0.0, gap=1.0):
    """Each token has log-probability -1 + shift, and the token 100 above it comes second."""
    value = None if shift is None else shift - 1
    return {
        "output_ids": tokens,
        "meta_info": {
            "output_token_logprobs": [[value, token, None] for token in tokens],
            "output_top_logprobs": [[[-1, t, None], [-1 - gap, t + 100, None]] for t in tokens],
        },
    }


def test_rounding_is_no_difference():
    verdict = judge(reply([1, 2, 3], shift=2e-6), reply([1, 2, 3]), FLOAT32)
    assert verdict.problem is None and len(verdict.errors) == 3


@pytest.mark.parametrize(
    ("got", "says"),
    [
        (reply([1, 2, 3], shift=0.03), "log-probability of token 0"),
        (reply([1, 2, 3], shift=None), "log-probability of token 0"),
        (reply([1, 2, 3], shift=float("nan")), "log-probability of token 0"),
        (reply([1, 2, 3], gap=1.03), "a runner-up to token 0"),
        (reply([1, 102, 3]), "token 1 is 102, but plain decoding gives 2"),
        (reply([1, 7, 3]), "outside its best 2"),
        (reply([1, 2]), "2 tokens came"),
        (reply([1, 2, 3, 4]), "4 tokens came"),
        (reply([1]) | {"output_ids": [1, 2, 3]}, "not those of the tokens"),
    ],
)
def test_a_difference_is_named(got, says):
    assert says in judge(got, reply([1, 2, 3]), FLOAT32).problem


def test_bfloat16_may_swap_two_tokens_only_where_their_logits_nearly_tie():
    swapped = reply([1, 102, 9], gap=0.125)
    close = judge(swapped, reply([1, 2, 3], gap=0.125), BFLOAT16)
    assert close == Verdict(None, [0.0], near_tie=True, gap=0.125, runner_up=0.125)
    assert judge(swapped, reply([1, 2, 3], gap=0.5), BFLOAT16).problem
    assert judge(swapped, reply([1, 2, 3], gap=0.125), FLOAT32).problem


def test_a_runner_up_that_one_list_lacks_is_off_by_at_least_its_lead_over_that_lists_last():
    ours, plain = reply([1]), reply([1])
    ours["meta_info"]["output_top_logprobs"][0][1] = [-2, 7, None]
    assert judge(ours, plain, FLOAT32).problem is None
    ours["meta_info"]["output_top_logprobs"][0][1] = [-1.5, 7, None]
    assert judge(ours, plain, FLOAT32).runner_up == 0.5


@pytest.mark.parametrize(
    ("dtype", "kv", "error"),
    [("float32", "auto", 1e-3), ("auto", "auto", 0.1), ("float32", "fp8_e4m3", 0.2)],
)
def test_the_tolerance_follows_the_servers_precision(dtype, kv, error):
    assert tolerance_for({"dtype": dtype, "kv_cache_dtype": kv}, toy=True).error == error


def test_bfloat16_does_not_excuse_an_error_on_every_token():
    tokens = list(range(48))
    assert "on average" in judge(reply(tokens, shift=0.1), reply(tokens), BFLOAT16).problem


@pytest.mark.parametrize(
    ("compared", "counters", "says"),
    [
        (9, {}, "verified no tree"),
        (9, {"steps": 5, "off_chain_steps": 0}, "none of 5 steps was accepted off the chain"),
        (1, {"steps": 5, "off_chain_steps": 2}, "only 1 tokens to compare"),
    ],
)
def test_equal_output_does_not_pass_a_run_that_showed_nothing(compared, counters, says):
    with pytest.raises(SmokeFailed, match=says):
        conclude({"prompt 1": Verdict(errors=[0.0] * compared)}, counters)


def test_a_summary_and_a_failure_state_the_errors_that_were_seen():
    counters = {"steps": 2, "off_chain_steps": 1}
    tie = Verdict(errors=[0.01, 0.03], near_tie=True, gap=0.125)
    summary = conclude({"prompt 1": tie}, counters)
    assert "largest error 3.0e-02, mean 2.0e-02" in summary and "widest logit gap 0.12" in summary
    with pytest.raises(SmokeFailed, match=r"largest error 5\.0e-01"):
        conclude({"prompt 1": judge(reply([1], shift=0.5), reply([1]), BFLOAT16)}, counters)


def sampled(ranks, shift=0.0):
    """A reply whose tokens have these ranks, and plain decoding's prefill of it."""
    values = [-1.0, -1.1, -1.2, -1.5]
    scored = [[values[rank], rank, None] for rank in ranks]
    tops = [[[value, rank, None] for rank, value in enumerate(values)]] * len(ranks)
    drawn = {"output_token_logprobs": [[value + shift, *rest] for value, *rest in scored]}
    prefill = {"input_token_logprobs": [None, *scored], "input_top_logprobs": [None, *tops]}
    return {"output_ids": ranks, "meta_info": drawn}, {"meta_info": prefill}


@pytest.mark.parametrize(
    ("replies", "says"),
    [
        (sampled([0, 2, 1]), None),
        (sampled([0] * 5), None),
        (sampled([0] * 48), "none was sampled"),
        (sampled([0, 3, 1]), "token 1 is not among the best 3"),
        (sampled([0, 2, 1], shift=0.03), "log-probability of token 0"),
    ],
)
def test_a_sampled_reply_must_be_a_draw_from_the_models_own_scores(replies, says):
    problem = judge_sampled(*replies, 3, FLOAT32).problem
    assert says in problem if says else problem is None


def chat_reply(tokens, text=None, tops_of=lambda at: at):
    entries = [{"token": token, "logprob": -1.0 - at} for at, token in enumerate(tokens)]
    entries = [one | {"top_logprobs": [entries[tops_of(at)]]} for at, one in enumerate(entries)]
    message = {"content": "".join(tokens) if text is None else text}
    return {"choices": [{"message": message, "logprobs": {"content": entries}}]}


@pytest.mark.parametrize(
    ("got", "says"),
    [
        (chat_reply("abc", tops_of=lambda at: 0), "top_logprobs of token 1"),
        (chat_reply("ab", text="abc"), "only up to token 2"),
        (chat_reply("axc"), "token 1 is x"),
        (chat_reply("ab"), "2 tokens came"),
    ],
)
def test_a_difference_in_a_chat_is_named(got, says):
    assert says in chat.judge_chat(got, chat_reply("abc"), FLOAT32).problem


def test_a_stream_may_lose_the_scores_of_a_character_that_spans_tokens():
    plain = chat_reply("a\ufffd\ufffdb", text="a\u00e9b")
    assert chat.judge_chat(chat_reply("ab", text="a\u00e9b"), plain, FLOAT32) == Verdict(None, [0])


@pytest.mark.parametrize(
    ("budgets", "graphs", "flags", "missed"),
    [
        ("16 0", "True True", (), None),
        ("16 0", "True False", (), "CUDA graphs"),
        ("16 0", "", (), "CUDA graphs"),
        ("16 0", "False", ("--disable-cuda-graph",), None),
        ("16 0", "False", ("--disable-piecewise-cuda-graph",), "CUDA graphs"),
        ("16 0", "False", ("--cuda-graph-bs-prefill", "1", "--log-level", "info"), "CUDA graphs"),
        ("16 0", "True False", ("--cuda-graph-max-bs", "8", "--tp", "2"), "CUDA graphs"),
        ("16 0", "True False", ("--cuda-graph-max-bs-decode=2",), None),
        ("16 0", "", ("--log-level", "warning"), None),
        ("16", "True", ("--tp", "2"), "the chain tier"),
        ("16", "True", ("--max-running-requests=1",), None),
        ("0", "True", ("--speculative-ddtree-schedule", "chain"), "a tree tier"),
    ],
)
def test_a_gpu_run_fails_for_a_tier_or_graph_that_no_flag_rules_out(
    tmp_path, budgets, graphs, flags, missed
):
    info = {"internal_states": [{"ddtree": {"steps_by_budget": dict.fromkeys(budgets.split(), 1)}}]}
    log = "\n".join(f"Decode batch, #token: 9, cuda graph: {used}" for used in graphs.split())
    server = SimpleNamespace(get=lambda path: info, log=lambda: log)
    launch = Launch(Runtime(tmp_path, tmp_path, tmp_path, "cuda", user_flags=flags))
    run = production.PendingReplies(launch, server, SimpleNamespace(prompts=[[1]] * 4), 4, BFLOAT16)
    production.note_tiers_and_graphs(run)
    result = {"prompt 1": Verdict(errors=[0.0])}, {"steps": 1, "off_chain_steps": 1}, run.coverage
    if missed:
        with pytest.raises(SmokeFailed, match=f"did not test {missed}"):
            conclude(*result)
    else:
        assert ("not covered with these settings" in conclude(*result)) == bool(flags)


@pytest.mark.parametrize(
    ("release", "flag"),
    [("0.5.11", "--disable-piecewise-cuda-graph"), ("1.0.1", "--disable-prefill-cuda-graph")],
)
def test_a_toy_on_a_gpu_captures_no_prefill_graphs(tmp_path, release, flag):
    launch = Launch(Runtime(tmp_path, stock_tree(release), tmp_path, "cuda"))
    assert server_flags.for_model(launch, SimpleNamespace(toy=True, hybrid=False)) == [flag]
    assert server_flags.for_model(launch, SimpleNamespace(toy=False, hybrid=False)) == []


def test_an_unknown_toy_model_is_refused_with_the_choices():
    with pytest.raises(BadInput, match="toy:dense, toy:hybrid, toy:sliding"):
        models.choose(Launch(None, "toy:huge"), 1, 4)
