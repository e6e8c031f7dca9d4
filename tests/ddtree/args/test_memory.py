"""How many requests of a 27B hybrid fit on real cards, by SGLang's own sizing."""

import re

import pytest

from tests.check_args.test_cards import EXTRA_BUFFER, long, serving
from tests.support.arguments import examine_all, write_real_configs
from tests.support.launch import CHECKOUT, runtime

pytestmark = pytest.mark.launch


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_real_configs(tmp_path_factory.mktemp("models"))


def memory_on(version, card, cases):
    found = examine_all(runtime(version), {n: (flags, {}) for n, flags in cases.items()}, card=card)
    assert [outcome["failure"] for outcome in found.values()] == [None] * len(cases)
    return {name: outcome["memory"] for name, outcome in found.items()}


@pytest.mark.parametrize("card", [long("h100"), long("rtx-pro-6000"), long("b200")])
def test_on_1_0_1_ddtree_admits_as_many_requests_as_dflash(models, card):
    cases = {name: serving(models, name) for name in ("DFLASH", "DDTREE")}
    cases["short"] = [*cases["DDTREE"], "--context-length", "8192"]
    dflash, ddtree, short = memory_on("1.0.1", card, cases).values()
    assert ddtree["running_requests"] >= dflash["running_requests"] > 0
    # The trees' buffers come out of the pool, and their masks grow with the context.
    assert 0.85 * dflash["kv_tokens"] < ddtree["kv_tokens"] < short["kv_tokens"]
    assert short["kv_tokens"] < dflash["kv_tokens"]


@pytest.mark.parametrize(("card", "ranks"), [("a6000", 2), long("rtx-pro-6000", 1)])
def test_on_0_5_11_ddtree_starts_unless_each_node_keeps_a_state(models, card, ranks):
    flags = [*serving(models, "DDTREE"), *EXTRA_BUFFER, "--tp", str(ranks)]
    cases = {"factors": flags, "states": [*flags, "--speculative-ddtree-state-per-node"]}
    factors, states = memory_on("0.5.11", card, cases).values()
    assert factors["running_requests"] >= 6
    assert factors["kv_tokens"] > 50_000
    assert states["running_requests"] == 0
    assert "GiB short" in states["error"]
    assert "without --speculative-ddtree-state-per-node" in states["error"]


@pytest.mark.parametrize(("card", "ranks"), [("a6000", 2), long("rtx-pro-6000", 1)])
def test_the_manuals_launch_command_fits_its_machines(models, card, ranks):
    page = (CHECKOUT.root / "docs" / "ddtree-flags.md").read_text().replace("\\\n", "")
    page = page.replace("/models/qwen3.6-27b-dflash", str(models / "dflash"))
    page = page.replace("/models/qwen3.6-27b", str(models / "hybrid-27b"))
    flags = (
        re.findall(r"sglang\.launch_server (.*)", page)[0]
        .replace("--tp 2", f"--tp {ranks}")
        .split()
    )
    found = examine_all(runtime("0.5.11"), {"": (flags, {})}, card=card)[""]
    assert found["failure"] is None
    assert found["resolved"]["attention_backend"] == "flashinfer"
    assert found["resolved"]["speculative_ddtree_attention_backend"] == "flashinfer"
    assert found["memory"]["running_requests"] == 8
    assert 65536 < found["memory"]["kv_tokens"] < 262144
