"""The chain tier's use of DFlash's own step, and the tier that `auto` settles on."""

import re
from collections import Counter

from patches.ddtree.smoke.models import toy_prompt
from patches.ddtree.smoke.replies import request
from tests.ddtree.server.rig import greedy, silent


class StockStep:
    """For a schedule that runs the chain with four requests."""

    def test_the_chain_tier_runs_dflashs_step_and_leaves_exact_caches(self, rig):
        firsts = [request(toy_prompt(seed, rig.boundary - 2), 9) for seed in range(60, 64)]
        before = rig.counters()["stock_steps"]
        replies = rig.send(*map(silent, firsts))
        assert rig.counters()["stock_steps"] >= before + 4
        for one, reply in zip(firsts, replies, strict=True):
            assert reply["output_ids"] == rig.plain(one)["output_ids"]
        turn = request([*firsts[0]["input_ids"], *replies[0]["output_ids"], 7], 2)
        (reply,) = rig.agree(turn)
        assert reply["meta_info"]["cached_tokens"] >= rig.boundary

    def test_a_chain_with_min_p_does_not_take_dflashs_step_on_a_cpu(self, rig):
        """There DFlash would fall back to greedy decoding."""
        before = rig.counters()
        rig.send(*(silent(greedy(seed, 3, temperature=1.0, min_p=0.1)) for seed in range(4)))
        after = rig.counters()
        assert after["steps_by_budget"]["0"] > before["steps_by_budget"].get("0", 0)
        assert after["stock_steps"] == before["stock_steps"]


class MeasuredBudget:
    def test_auto_finds_that_the_chain_is_cheapest_here_and_the_output_is_unchanged(self, rig):
        """Under the interpreter, building a tree of 63 nodes takes longer than verifying it."""
        one, used = greedy(0, 24), []
        with rig.switched_on("measure"):
            while not used or set(used[-1]) != {"0"}:
                assert len(used) < 15, used
                before = Counter(rig.counters()["steps_by_budget"])
                assert rig.send(silent(one))[0]["output_ids"] == rig.plain(one)["output_ids"]
                rig.settle()
                used.append(Counter(rig.counters()["steps_by_budget"]) - before)
        counters = rig.counters()
        assert used[0].most_common(1)[0][0] == "63", used
        assert counters["gain_over_chain"] == 1.0
        assert re.search(r"DDTree budget: 0, .* gain over the chain: 1.00x", rig.server.log())
        assert re.search(r"^sglang:ddtree_gain\S* 1.0", rig.server.get("/metrics"), re.MULTILINE)
