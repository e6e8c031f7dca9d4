"""Without --speculative-algorithm DDTREE, the patched server is the stock one."""

import pytest

from patches.ddtree.smoke.models import toy_pair
from patches.ddtree.smoke.plain import FLAGS
from patchkit.launch.server import Rejected
from patchkit.launch.smoke import Launch
from tests.ddtree.server.rig import CONTEXT, greedy, running, stock_answers
from tests.support.launch import runtime

pytestmark = [pytest.mark.launch, pytest.mark.releases]


def test_plain_decoding_gives_the_same_bits(release, tmp_path):
    with running(release, "dense", FLAGS, tmp_path, algorithm=None) as rig:
        for one in (greedy(1), greedy(0, 24, repetition_penalty=1.3)):
            (reply,) = rig.agree(one)
            key = "output_top_logprobs"
            assert reply["meta_info"][key] == rig.plain(one)["meta_info"][key]
        assert rig.counters() == {}


def test_dflash_takes_the_same_steps_and_refuses_the_same_requests(release, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_DFLASH_STOCK_DRAFTER", "1")
    stock = Launch(runtime(release, series=()))
    pair = toy_pair(stock, "dense")
    flags = ["--context-length", str(CONTEXT), "--speculative-algorithm", "DFLASH"]
    flags += ["--speculative-draft-model-path", str(pair / "draft")]
    with (
        running(release, "dense", FLAGS, tmp_path, algorithm="DFLASH") as rig,
        stock_answers(release, str(pair / "target"), flags) as stock_dflash,
    ):
        for seed in (0, 1):
            one = greedy(seed, 24) | {"return_logprob": False, "top_logprobs_num": 0}
            (reply,), wanted = rig.send(one), stock_dflash(one)
            assert reply["output_ids"] == wanted["output_ids"]
            assert reply["meta_info"]["spec_verify_ct"] == wanted["meta_info"]["spec_verify_ct"]
        assert rig.counters() == {}
        if release == "0.5.11":
            with pytest.raises(Rejected, match=r"DFLASH.*return_logprob"):
                rig.send(greedy(1))
