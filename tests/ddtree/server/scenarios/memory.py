"""What a tree leaves in the caches, and what happens when they fill up."""

import json

from patches.ddtree.smoke.models import toy_prompt
from patches.ddtree.smoke.replies import request
from tests.ddtree.server.rig import greedy

POOL, CHUNK = 320, 64
FLAGS = [
    f"--max-total-tokens={POOL}",
    f"--chunked-prefill-size={CHUNK}",
    "--schedule-conservativeness=0.01",  # Admit requests whose replies will not fit.
    "--decode-log-interval=1",
]


def second_turn(rig, tokens=5):
    """Send a first turn that decodes across the boundary, and return the request that follows."""
    first = request(toy_prompt(50, rig.boundary - 12), 18)
    with rig.leaving_the_chain():
        said = rig.send(first)[0]["output_ids"]
    assert said == rig.plain(first)["output_ids"]
    return request([*first["input_ids"], *said, 7], tokens)


def draft_key_error(rig):
    """How far the drafter's keys for decoded tokens are from those that their prefill gives."""
    second, keys, cached = second_turn(rig, tokens=1), [], []
    for _ in range(2):
        with rig.switched_on("dump-draft-keys"):
            cached.append(rig.send(second)[0]["meta_info"]["cached_tokens"])
        keys.append(json.loads((rig.switches / "draft-keys.json").read_text()))
        rig.settle()
    assert cached[0] >= rig.boundary and cached[1] == 0
    return max(abs(decoded - prefilled) for decoded, prefilled in zip(*keys, strict=True))


class Caches:
    def test_a_second_turn_reuses_what_accepted_paths_left_in_the_radix_cache(self, rig):
        (reply,) = rig.agree(second_turn(rig))
        assert reply["meta_info"]["cached_tokens"] >= rig.boundary

    def test_the_drafter_gets_the_hidden_states_of_the_accepted_path(self, rig):
        assert draft_key_error(rig) < 1e-3

    def test_a_prompt_prefilled_in_chunks_joins_a_short_one(self, rig):
        before = len(rig.server.log())
        rig.agree(greedy(2, 9), request(toy_prompt(51, 2 * CHUNK + 9), 8))
        assert rig.server.log()[before:].count("Prefill batch") >= 3


class Pressure:
    def test_a_request_retracted_for_lack_of_memory_resumes_exactly(self, rig):
        """The prompts leave room for a few steps, and not for the replies."""
        # What the scheduler sets aside for a request: a draft block, or two.
        reserve = 8 if rig.version == "0.5.11" else 16
        lengths = (2 * CHUNK, POOL - 2 * CHUNK - 2 * reserve - 12)
        requests = [request(toy_prompt(n, n), 18, frequency_penalty=0.2) for n in lengths]
        before = len(rig.server.log())
        with rig.leaving_the_chain():
            infos = [reply["meta_info"] for reply in rig.agree(*requests)]
        assert sum(info.get("total_retractions", info.get("num_retractions")) for info in infos)
        log = rig.server.log()[before:]
        assert "DDTree budget" in log[: log.index("KV cache pool is full")], "no step came first"
