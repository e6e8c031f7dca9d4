"""A sliding-window model frees what has left its window, and says the same."""

import re

import pytest

from patches.ddtree.smoke.replies import FLOAT32, judge_sampled, request
from tests.ddtree.server.rig import greedy, running

pytestmark = [pytest.mark.launch, pytest.mark.releases]


@pytest.mark.parametrize("release", ["0.5.11", "0.5.14", "0.5.17"])
def test_a_long_reply_holds_fewer_window_slots_than_tokens(release, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_SWA_EVICTION_INTERVAL", "2")
    monkeypatch.setenv("SGLANG_SWA_EVICTION_INTERVAL_MULTIPLIER", "0.4")  # Its name before 0.5.14.
    flags = ["--speculative-ddtree-schedule", "1:15", "--decode-log-interval", "1"]
    with running(release, "sliding", flags, tmp_path) as rig:
        one = greedy(1, 36, ignore_eos=True)
        (reply,) = rig.send(one)
        usage = re.findall(r"#full token: (\d+).*#swa token: (\d+)", rig.server.log())
        assert any(int(window) < int(full) for full, window in usage)
        rig.settle()
        scoring = request(one["input_ids"] + reply["output_ids"], 1) | {"logprob_start_len": 0}
        assert judge_sampled(reply, rig.send(scoring)[0], 1, FLOAT32).problem is None
        rig.settle()
