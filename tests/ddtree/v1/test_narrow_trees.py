"""Trees that are narrower than the drafter's block, or than the schedule would like."""

import pytest

from patches.ddtree.smoke.models import toy_prompt
from patches.ddtree.smoke.replies import request
from tests.ddtree.server.rig import CONTEXT, greedy, running

pytestmark = [pytest.mark.launch, pytest.mark.releases]


def test_a_budget_below_the_block_is_exact_up_to_the_context_limit(tmp_path):
    flags = "--speculative-ddtree-budget 3 --speculative-ddtree-topk-cap 2 --page-size 4"
    flags += " --speculative-dflash-draft-window-size 16"
    with running("0.5.11", "dense", flags.split(), tmp_path) as rig:
        with rig.leaving_the_chain():
            rig.agree(greedy(0, 24), greedy(1))
        rig.agree(request(toy_prompt(4, CONTEXT - 8), 6))
        assert set(rig.counters()["steps_by_budget"]) == {"3"}


def test_the_budget_falls_when_kv_slots_run_short_and_the_request_goes_on(tmp_path):
    flags = "--speculative-ddtree-schedule 1:32 --max-total-tokens 64"
    with running("0.5.11", "dense", flags.split(), tmp_path) as rig:
        rig.agree(request(toy_prompt(0, 24), 24))
        assert set(rig.counters()["steps_by_budget"]) == {"32", "0"}
        rig.settle()
