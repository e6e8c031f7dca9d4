"""A hybrid model's recurrent state, and the checkpoints of it in the radix cache."""

import pytest

from patches.ddtree.smoke.models import toy_prompt
from patches.ddtree.smoke.replies import request
from tests.ddtree.server.rig import greedy


class Checkpoints:
    @pytest.fixture(scope="class")
    @classmethod
    def turns(cls, running_rig):
        """A turn whose checkpoint is at a node that a chain would hold elsewhere, and the next."""
        seen = running_rig.switches / "checkpoint-left-the-chain"
        seen.unlink(missing_ok=True)
        for seed in range(12):
            first = request(toy_prompt(seed, running_rig.boundary - 3), 5)
            said = running_rig.send(first)[0]["output_ids"]
            running_rig.settle()
            if seen.exists():
                return first, request([*first["input_ids"], *said, 7], 3)
        pytest.fail("every checkpoint fell on the chain")

    def test_a_checkpoint_holds_the_state_of_its_own_node(self, rig, turns):
        rig.send(turns[0])
        (reply,) = rig.agree(turns[1])
        assert reply["meta_info"]["cached_tokens"] == rig.boundary

    def test_the_comparison_fails_when_the_checkpoint_goes_by_count(self, rig, turns):
        with rig.switched_on("checkpoint-by-count"):
            rig.send(turns[0])
        (problem,) = rig.problems(turns[1:], rig.send(turns[1]))
        assert "plain decoding" in problem


class RecurrentState(Checkpoints):
    @pytest.mark.parametrize("fault", ["state-follows-the-chain", "commit-by-count"])
    def test_the_comparison_fails_for_a_wrong_recurrent_state(self, rig, fault):
        one = greedy(1)
        with rig.switched_on(fault):
            (problem,) = rig.problems([one], rig.send(one))
        assert "plain decoding" in problem
