"""DFLASH commands from public model cards and service units, with DDTREE in DFLASH's place.

Each goes through its release's real argument handling, which is told of the command's GPU.
"""

import functools
import json
from pathlib import Path

import pytest

from tests.support.arguments import examine_all, write_configs, write_real_configs
from tests.support.launch import runtime

pytestmark = [pytest.mark.slow, pytest.mark.releases]

COMMANDS = json.loads(Path(__file__).with_name("dflash_commands.json").read_text())
BACKENDS = (
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "speculative_draft_attention_backend",
    "linear_attn_prefill_backend",
    "linear_attn_decode_backend",
    "linear_attn_verify_backend",
    "page_size",
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    models = write_real_configs(tmp_path_factory.mktemp("models"), sizes=False)

    @functools.cache
    def on(release, card):
        cases = {
            f"{command['name']} {algorithm}": (
                [
                    *("--model-path", models / command["target"]),
                    *("--speculative-draft-model-path", models / command["drafter"]),
                    *("--speculative-algorithm", algorithm),
                    *command["flags"].split(),
                ],
                command["env"],
            )
            for command in COMMANDS
            for algorithm in ("DFLASH", "DDTREE")
            if (command["release"], command["card"]) == (release, card)
        }
        return examine_all(runtime(release), cases, card=card)

    return on


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command["name"])
def test_the_command_runs_trees_and_keeps_dflashs_backends(outcomes, command):
    found = outcomes(command["release"], command["card"])
    dflash, ddtree = (found[f"{command['name']} {name}"] for name in ("DFLASH", "DDTREE"))
    assert ddtree["failure"] is None
    resolved = ddtree["resolved"]
    assert resolved["speculative_ddtree_schedule"] != "chain"
    assert "only DFlash's chain" not in str(ddtree["warnings"])
    fastest = "fa3" if command["card"] in ("h100", "h200") else "flashinfer"
    asked_for = {
        word
        for word in ("triton", "flashinfer")
        if f"--attention-backend {word}" in command["flags"]
    }
    assert {resolved["speculative_ddtree_attention_backend"]} == (asked_for or {fastest})
    if dflash[
        "failure"
    ]:  # Two commands, which SGLang refuses on this GPU with any other algorithm.
        assert "requires --mamba-ssm-dtype bfloat16" in dflash["failure"]["message"]
        assert resolved["linear_attn_decode_backend"] == "triton"
        return
    assert [resolved.get(f) for f in BACKENDS] == [dflash["resolved"].get(f) for f in BACKENDS]


@pytest.mark.parametrize("release", ["0.5.11", "1.0.1"])
def test_latent_attention_keeps_its_backend_and_the_sparse_kind_is_refused(release, tmp_path):
    models = write_configs(tmp_path)
    tree = ["--speculative-algorithm", "DDTREE", "--speculative-draft-model-path", models / "draft"]
    cases = {name: (["--model-path", models / name, *tree], {}) for name in ("latent", "sparse")}
    found = examine_all(runtime(release), cases, card="h100")
    assert found["latent"]["resolved"]["attention_backend"] == "fa3"
    assert found["latent"]["resolved"]["speculative_ddtree_attention_backend"] == "triton"
    assert "does not serve sparse attention" in found["sparse"]["failure"]["message"]
