"""SGLang's own choice of backends and its own memory sizing, on simulated cards."""

import json

import pytest

from tests.support.arguments import examine_all, write_real_configs
from tests.support.launch import RELEASES, runtime

pytestmark = pytest.mark.launch
EXTRA_BUFFER = ["--mamba-scheduler-strategy", "extra_buffer"]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.releases)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_real_configs(tmp_path_factory.mktemp("models"))


def serving(models, algorithm="DFLASH"):
    drafter = ["--speculative-draft-model-path", models / "dflash"]
    return ["--model-path", models / "hybrid-27b", "--speculative-algorithm", algorithm, *drafter]


def on_card(version, card, flags, series=()):
    return examine_all(runtime(version, series), {"": (flags, {})}, card=card)[""]


@pytest.mark.parametrize(
    ("card", "backend", "requests"),
    [("h100", "fa3", 2), long("rtx-pro-6000", "flashinfer", 10), long("b200", "trtllm_mha", 48)],
)
def test_dflash_on_1_0_1_gets_the_cards_backend_and_as_many_requests_as_fit(
    models, card, backend, requests
):
    found = on_card("1.0.1", card, serving(models))
    assert found["resolved"]["attention_backend"] == backend
    assert found["memory"]["running_requests"] == pytest.approx(requests, abs=1)
    assert found["memory"]["kv_tokens"] > 0


@pytest.mark.parametrize(("card", "ranks"), [("a6000", 2), long("rtx-pro-6000", 1)])
def test_dflash_on_0_5_11_lacks_memory_and_the_flags_that_help_are_named(
    patchkit, models, card, ranks
):
    patchkit("pull", "--from", "pypi:0.5.11")
    flags = [*serving(models), *EXTRA_BUFFER, "--tp", ranks, "--api-key", "abc"]
    said = patchkit("check-args", "--json", "--card", card, "--", *flags, status=1).stdout
    report = json.loads(said)
    assert (report["status"], report["card"]["count"]) == ("refused", ranks)
    assert report["resolved"]["attention_backend"] == "flashinfer"
    assert report["resolved"]["api_key"] == "***"
    memory = report["memory"]
    assert (memory["running_requests"], memory["kv_tokens"]) == (0, 0)
    # 48 requests reserve 110 GiB of states, which the ranks share.
    assert 110 / ranks - 30 < memory["lacking_gib"] < 110 / ranks
    fewer = memory["would_help"][0]
    assert fewer["flags"][0] == "--max-running-requests"
    assert 0 < fewer["running_requests"] <= int(fewer["flags"][1])


@pytest.mark.releases
def test_without_a_size_the_flags_are_accepted_and_no_memory_is_claimed(patchkit, tmp_path):
    patchkit("pull", "--from", "pypi:1.0.1")
    flags = serving(write_real_configs(tmp_path, sizes=False))
    said = patchkit("check-args", "--card", "H100", "--", *flags).stdout
    assert said.startswith("accepted: sglang 1.0.1 takes these flags on 1 x NVIDIA H100")
    assert "--attention-backend fa3" in said
    assert "memory: no estimate" in said
    assert "model.safetensors.index.json" in said


@pytest.mark.releases
@pytest.mark.parametrize("version", RELEASES)
def test_every_release_sizes_its_pools(models, version):
    flags = [*serving(models), "--disable-radix-cache", "--max-running-requests", "3", "--tp", "2"]
    found = on_card(version, "h200", flags)
    assert found.get("no_estimate") is None
    assert found["memory"]["running_requests"] == 3
    # A token takes 42 KiB on each card, the drafter's layers included, and 60 to 100 GiB are free.
    assert 60 < found["memory"]["kv_tokens"] * 42 / 2**20 < 100
