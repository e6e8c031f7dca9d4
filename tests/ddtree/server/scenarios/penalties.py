"""Penalties and logit bias, which every node must compute along its own path."""

import pytest

from tests.ddtree.server.rig import greedy

PENALTIES = {
    "frequency": {"frequency_penalty": -0.4},
    "presence": {"presence_penalty": 0.6},
    "repetition": {"repetition_penalty": 1.3},
}


def said(reply):
    return reply["output_ids"]


class Penalties:
    def test_penalties_that_differ_within_a_batch_follow_each_nodes_path(self, rig):
        # Log-probabilities are normalised after the penalty, so each token on a node's path
        # shows in them even where it does not change the choice.
        requests = [greedy(0, 24, **penalty) for penalty in PENALTIES.values()]
        with rig.leaving_the_chain():
            replies = rig.agree(*requests)
        for reply in replies:
            assert rig.problems([greedy(0, 24)], [reply]), "the penalty changed nothing"

    def test_logit_bias_applies_to_every_node(self, rig):
        unbiased = said(rig.plain(greedy(1)))
        bias = {str(unbiased[6]): -100, str(unbiased[2]): 0.3}
        biased, _ = rig.agree(greedy(1, logit_bias=bias), greedy(2, 9))
        assert unbiased[6] not in said(biased)

    @pytest.mark.parametrize("spare", [0, 1])
    def test_min_new_tokens_ends_at_the_right_depth_of_a_path(self, rig, mid_path, spare):
        seed, tokens, _ = mid_path
        least = len(tokens) - spare
        (reply,) = rig.agree(greedy(seed, stop_token_ids=tokens[-1:], min_new_tokens=least))
        assert (said(reply) == tokens) == bool(spare)
