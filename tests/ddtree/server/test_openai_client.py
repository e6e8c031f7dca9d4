"""The `openai` client gets JSON and tool calls from a real model, as under plain decoding."""

import json
from pathlib import Path

import pytest

from patches.ddtree.smoke import models
from patches.ddtree.smoke.replies import tree_counters
from patchkit.launch.smoke import Launch
from tests.support.launch import run_inside, runtime

pytestmark = [pytest.mark.launch, pytest.mark.releases]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = [
    "--grammar-backend",
    "xgrammar",
    "--tool-call-parser",
    "qwen",
    "--attention-backend",
    "torch_native",
    "--constrained-json-disable-any-whitespace",
    "--context-length",
    "512",
]
# Over stand-in kernels: thirty layers under Triton's interpreter take seconds a step.
TREES = [
    "--speculative-algorithm",
    "DDTREE",
    "--speculative-ddtree-schedule",
    "*:15",
    "--speculative-ddtree-attention-backend",
    "flashinfer",
    "--speculative-draft-attention-backend",
    "triton",
]
STAND_INS = Path(__file__).parents[2] / "support" / "flash_backends.py"
PROMPT = [1, 4093, 198]  # What the drafter is fitted to: the start of a user's turn.


def replies_of(server, rt):
    script = Path(__file__).with_name("openai_client.py")
    try:
        return json.loads(run_inside(rt, script, server.url, timeout=3600).splitlines()[-1])
    finally:
        print(server.log()[-6000:])  # pytest shows it after a failure.


@pytest.mark.parametrize("release", ["0.5.11", "1.0.1"])
def test_json_and_tool_calls_are_valid_and_equal_plain_decodings(release):
    stock, patched = runtime(release, series=()), runtime(release)
    drafter = models._fitted_drafter(Launch(stock), MODEL, [PROMPT], 16)
    trees = [*FLAGS, *TREES, "--speculative-draft-model-path", str(drafter)]
    with stock.server(MODEL, FLAGS, tokenizer=True) as server:
        wanted = replies_of(server, stock)
    with patched.server(MODEL, trees, {}, [STAND_INS], tokenizer=True) as server:
        got = replies_of(server, patched)
        assert tree_counters(server)["steps_by_budget"]["15"] > 0
    assert got == wanted
    for reply in got.pop("response_format"):
        assert json.loads(reply["content"])["city"] in ("Paris", "Rome")
    for reply in (reply for both in got.values() for reply in both):
        assert (reply["name"], reply["finish_reason"]) == ("visit", "tool_calls")
        assert json.loads(reply["arguments"])["city"] in ("Paris", "Rome")
