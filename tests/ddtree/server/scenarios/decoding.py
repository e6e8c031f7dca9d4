"""Greedy decoding, its log-probabilities, and the ways in which a request ends."""

import pytest

from patches.ddtree.smoke.models import toy_prompt
from patches.ddtree.smoke.replies import FLOAT32, request
from tests.ddtree.server.rig import CONTEXT, greedy


class Greedy:
    branching_prompt = 0  # The seed of one whose reply needs a branch of this server's trees.

    def test_a_request_alone_gets_plain_decodings_answer(self, rig):
        with rig.leaving_the_chain():
            (reply,) = rig.agree(greedy(self.branching_prompt, 24))
        assert reply["meta_info"]["spec_verify_ct"] < 20

    def test_requests_together_get_plain_decodings_answers(self, rig):
        with rig.leaving_the_chain():
            rig.agree(greedy(1), greedy(2, 9), greedy(3))


class Logprobs:
    def test_prompt_and_runner_up_log_probabilities_are_plain_decodings(self, rig):
        one = greedy(1) | {"logprob_start_len": 0, "token_ids_logprob": [3, 299]}
        with rig.leaving_the_chain():
            (reply,) = rig.agree(one)
        for key in ("input_top_logprobs", "output_top_logprobs", "output_token_ids_logprobs"):
            got, wanted = (
                {
                    (at, token): value
                    for at, row in enumerate(each["meta_info"][key])
                    for value, token, _ in row or ()
                }
                for each in (reply, rig.plain(one))
            )
            assert wanted and got == pytest.approx(wanted, abs=FLOAT32.error), key

    def test_a_request_without_log_probabilities_shares_a_batch_with_one_that_has_them(self, rig):
        silent = greedy(3) | {"return_logprob": False, "top_logprobs_num": 0}
        replies = rig.send(silent, greedy(1))
        assert replies[0]["output_ids"] == rig.plain(greedy(3))["output_ids"]
        assert rig.problems([greedy(1)], replies[1:]) == []


class Endings:
    @pytest.fixture(scope="class")
    @classmethod
    def mid_path(cls, running_rig):
        """A prompt's seed, a token that is new and has more after it in its step, and the step."""
        for seed in range(8):
            said = []
            for number, step in enumerate(running_rig.steps(greedy(seed))):
                if len(step) >= 3 and step[1] not in [*said, step[0]]:
                    return seed, [*said, *step[:2]], number
                said += step
        pytest.fail("no step accepted three tokens")

    def end_in_mid_path(self, rig, mid_path, **ending):
        seed, tokens, step = mid_path
        (reply,) = rig.agree(greedy(seed, **ending))
        assert reply["output_ids"] == tokens
        assert reply["meta_info"]["spec_verify_ct"] == step

    def test_a_stream_brings_whole_steps_that_add_up_to_plain_decodings_answer(self, rig):
        steps = rig.steps(greedy(1))
        assert 2 < len(steps) < sum(map(len, steps))

    def test_a_length_limit_in_mid_path_ends_the_reply_there(self, rig, mid_path):
        self.end_in_mid_path(rig, mid_path, tokens=len(mid_path[1]))

    def test_a_stop_token_in_mid_path_ends_the_reply_there(self, rig, mid_path):
        self.end_in_mid_path(rig, mid_path, stop_token_ids=mid_path[1][-1:])

    def test_a_request_runs_up_to_the_context_limit_though_its_tree_reaches_past_it(self, rig):
        prompt = toy_prompt(40, CONTEXT - 12)
        (reply,) = rig.agree(request(prompt, 11))
        assert len(prompt) + len(reply["output_ids"]) >= CONTEXT - 2

    def test_an_aborted_request_stops_and_leaves_its_neighbour_alone(self, rig):
        doomed, neighbour = greedy(0, 150), greedy(3)
        body = {key: [doomed[key], neighbour[key]] for key in doomed} | {"rid": ["doomed", "kept"]}
        last = {}
        for event in rig.server.stream("/generate", body):
            name = event["meta_info"]["id"]
            if name == "doomed" and len(last.get(name, event)["output_ids"]) > 1:
                rig.server.post("/abort_request", {"rid": name})
            last[name] = event
        assert last["doomed"]["meta_info"]["finish_reason"]["type"] == "abort"
        said = last["doomed"]["output_ids"][:24]
        assert len(said) > 1
        assert said == rig.plain(greedy(0, 24))["output_ids"][: len(said)]
        assert rig.problems([neighbour], [last["kept"]]) == []
