"""Grammars and custom logit processors in real DDTree servers, against plain decoding."""

import json
import re

import pytest

from patches.ddtree.smoke.toys.vocabulary import PIECES
from tests.ddtree.server.rig import greedy, running

pytestmark = pytest.mark.launch

# A batch of one or two runs a tree, and a batch of three the chain.
FLAGS = ["--speculative-ddtree-schedule", "1:16,2:12"]
SHARED = ["--grammar-backend", "xgrammar", "--constrained-json-disable-any-whitespace"]
SHARED += ["--enable-custom-logit-processor"]
# It seldom forbids the toy's own choice, so drafts are accepted. But what it allows changes with
# each character, so nodes of one depth have different masks.
ALTERNATING = "([^A-M][^N-Z])+"
SCHEMA = {
    "type": "object",
    "properties": {"ba": {"type": "string", "maxLength": 5}, "n": {"enum": [1, 22]}},
    "required": ["ba", "n"],
}
TAG = {
    "type": "tag",
    "begin": "[",
    "content": {"type": "regex", "pattern": "[a-z ]{9}"},
    "end": "]",
}
GRAMMARS = {
    "json_schema": json.dumps(SCHEMA),
    "ebnf": 'root ::= [a-z ]{6} ("!" | "?") [^!?]{5}',
    "structural_tag": json.dumps({"type": "structural_tag", "format": TAG}),
}


@pytest.fixture(scope="class")
def rig(request, release, tmp_path_factory):
    kind, flags, shared = request.cls.kind, FLAGS, SHARED
    if release == "0.5.11":
        shared = [*shared, "--reasoning-parser", "qwen3"]
        flags = [*flags, *["--mamba-scheduler-strategy", "extra_buffer"] * (kind == "hybrid")]
    with running(release, kind, flags, tmp_path_factory.mktemp("server"), shared=shared) as rig:
        yield rig


def with_processor(name, seed, **params):
    """A request for one of SGLang's own processors, pickled by name."""
    pickled = f"csglang.srt.sampling.custom_logit_processor\n{name}\n.".encode()
    processor = json.dumps({"callable": pickled.hex()})
    return greedy(seed, 8, custom_params=params) | {"custom_logit_processor": processor}


class Grammars:
    prompts, tokens = 3, 16

    def test_a_constrained_reply_is_plain_decodings_in_fewer_steps_than_the_chain(self, rig):
        bound = [greedy(seed, self.tokens, regex=ALTERNATING) for seed in range(self.prompts)]
        with rig.leaving_the_chain():
            by_tree = [rig.agree(one)[0] for one in bound]
        by_chain = [
            reply for at in range(0, len(bound), 3) for reply in rig.agree(*bound[at : at + 3])
        ]
        tree, chain = (
            sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)
            for replies in (by_tree, by_chain)
        )
        assert tree < chain

    def test_a_batch_can_mix_bound_and_free_requests(self, rig):
        rig.agree(greedy(1, 8), greedy(2, 8, regex=ALTERNATING))

    def test_a_grammar_starts_where_reasoning_ends(self, rig):
        """A bias makes the toy say "<", with which </think> begins, some way into its reply."""
        end = PIECES.index("<")
        for seed in range(8):
            info = rig.plain(greedy(seed, 6) | {"token_ids_logprob": [end]})["meta_info"]
            pairs = zip(
                info["output_token_logprobs"], info["output_token_ids_logprobs"], strict=True
            )
            gaps = [said[0] - asked[0][0] for said, asked in pairs]
            if (at := gaps.index(min(gaps))) > 1:
                break
        bias = {str(end): (gaps[at] + min(gaps[:at])) / 2}
        one = greedy(seed, 10, regex="[a-z]+", logit_bias=bias) | {"require_reasoning": True}
        (reply,) = rig.agree(one)
        if rig.version == "0.5.11":  # The other servers have no reasoning parser.
            assert reply["output_ids"].index(end) == at
            assert re.search("<[a-z]+$", reply["text"])


class WrongMask:
    def test_the_chains_mask_in_place_of_the_nodes_own_gives_a_wrong_answer(self, rig):
        """Last: a token that the grammar forbids can end the server."""
        bound = [greedy(seed, 16, regex=ALTERNATING) for seed in range(3)]
        with rig.switched_on("grammar-follows-the-chain"):
            assert any(rig.problems([one], rig.send(one)) for one in bound)


class EveryKind:
    @pytest.mark.parametrize("kind", GRAMMARS)
    def test_each_kind_of_grammar_is_followed_to_its_end(self, rig, kind):
        (reply,) = rig.agree(greedy(1, 40, **{kind: GRAMMARS[kind]}))
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"

    def test_a_sampled_request_keeps_to_its_grammar_beside_a_greedy_one(self, rig):
        batch = greedy(0, 8, regex=ALTERNATING), greedy(3, 12, regex="[a-f]{7}!", temperature=1.5)
        replies = rig.send(*batch)
        assert rig.problems(batch[:1], replies[:1]) == []
        assert re.fullmatch("[a-f]{7}!", replies[1]["text"])

    def test_the_first_level_holds_only_allowed_tokens_where_the_state_is_known(self, rig):
        """The drafter never guesses this text, so without that a step would give one token."""
        (reply,) = rig.agree(greedy(0, 12, regex="Q#Z%J&X@"))
        assert reply["text"] == "Q#Z%J&X@"
        if rig.version == "0.5.11":  # Under overlap scheduling the state lags a step.
            assert reply["meta_info"]["spec_verify_ct"] == 4

    def test_a_processor_of_fixed_tokens_applies_at_every_node(self, rig):
        said = rig.plain(greedy(1, 8))["output_ids"]
        one = with_processor("DisallowedTokensLogitsProcessor", 1, token_ids=said[3:4])
        (reply,) = rig.agree(one)
        assert said[3] not in reply["output_ids"]
        assert reply["meta_info"]["spec_verify_ct"] < 7

    def test_a_processor_that_reads_the_output_is_exact_beside_a_free_request(self, rig):
        name = "DeepseekOCRNoRepeatNGramLogitProcessor"
        one = with_processor(name, 1, ngram_size=1, window_size=64)
        rig.agree(one, greedy(2, 8) | {"custom_logit_processor": None})


class TestDense(WrongMask, EveryKind, Grammars):
    kind = "dense"


@pytest.mark.releases
class TestHybrid(WrongMask, Grammars):
    kind = "hybrid"
    prompts, tokens = 6, 20  # Its chain is good: three short replies differ only by chance.


@pytest.mark.releases
@pytest.mark.parametrize("release", ["0.5.14", "0.5.23"], scope="class")
class TestBetweenTheTwo(WrongMask, Grammars):
    """0.5.14 pauses overlap for a grammar, and 0.5.23 advances it during the verify pass."""

    kind = "dense"
