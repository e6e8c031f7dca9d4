"""What the smoke test passes and fails, and when it asks plain decoding again."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from patches.ddtree.smoke import models
from patches.ddtree.smoke.plain import plain_decoding
from patches.ddtree.smoke.replies import BFLOAT16, FLOAT32, Verdict, judge
from patches.ddtree.smoke.smoke import conclude
from patchkit.errors import BadInput
from patchkit.launch.runtime import Runtime
from patchkit.launch.smoke import Launch, SmokeFailed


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
    swapped = reply([1, 102, 9])
    close = judge(swapped, reply([1, 2, 3], gap=0.125), BFLOAT16)
    assert close == Verdict(None, [0.0], near_tie=True)
    assert judge(swapped, reply([1, 2, 3], gap=0.5), BFLOAT16).problem
    assert judge(swapped, reply([1, 2, 3], gap=0.125), FLOAT32).problem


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


def test_an_unknown_toy_model_is_refused_with_the_choices():
    with pytest.raises(BadInput, match="toy:dense, toy:hybrid, toy:sliding"):
        models.choose(Launch(None, "toy:huge"), 1, 4)


@dataclass(frozen=True)
class CountingRuntime(Runtime):
    starts: list = field(default_factory=list)

    @contextmanager
    def server(self, *args, **kwargs):
        self.starts.append(args)
        yield SimpleNamespace(post=lambda path, body: {"echo": body})


@pytest.fixture
def ask(tmp_path):
    """Ask plain decoding twice, and return whether that started a server."""
    for path in ("tree/sglang/srt/server_args.py", "model/model.safetensors"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text("old")

    def ask(flags=(), body="a request"):
        runtime = CountingRuntime(
            tmp_path / "env/bin/python", tmp_path / "tree", tmp_path / "cache"
        )
        with plain_decoding(
            Launch(runtime), str(tmp_path / "model"), flags, remember=True
        ) as plain:
            assert plain(body) == plain(body) == {"echo": body}
        assert len(runtime.starts) <= 1
        return bool(runtime.starts)

    assert ask()
    return ask


@pytest.mark.parametrize(
    ("path", "asks_again"),
    [
        ("tree/sglang/srt/server_args.py", True),
        ("tree/sglang/srt/speculative/spec_info.py", True),
        ("model/model.safetensors", True),
        ("env/lib/python3.12/site-packages/torch-9.dist-info/RECORD", True),
        ("tree/sglang/srt/speculative/ddtree/worker.py", False),
        ("tree/sglang/srt/__pycache__/server_args.pyc", False),
    ],
)
def test_remembered_answers_last_until_something_they_depend_on_changes(
    ask, tmp_path, path, asks_again
):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text("new")
    assert ask() == asks_again


def test_other_flags_requests_and_settings_are_asked_anew(ask, monkeypatch):
    assert ask(flags=["--page-size", "4"]) and ask(body="another")
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    assert ask()


def test_a_damaged_or_deleted_answer_is_asked_anew(ask, tmp_path):
    (answer,) = (tmp_path / "cache").rglob("*.json")
    answer.write_text("{")
    assert ask() and not ask()
    shutil.rmtree(tmp_path / "cache")
    assert ask()
