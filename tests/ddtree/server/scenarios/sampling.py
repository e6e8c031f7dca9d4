"""Sampled tokens must be draws from the target's own distribution.

Each reply is sent back as a prompt. Prefill, in which no tree takes part, then gives the exact
distribution at each of its positions, so every token is one independent trial.
"""

import math
from dataclasses import dataclass

import pytest

from patches.ddtree.smoke.models import toy_prompt
from patches.ddtree.smoke.replies import FLOAT32, request
from tests.ddtree.server.rig import greedy

VOCAB, TOKENS = 320, 24
LIMIT = 4  # Standard deviations. The server's generator is seeded.
SETTINGS = {
    "temperature": {"temperature": 0.3},
    "top-k": {"temperature": 1.5, "top_k": 2},
    "top-p": {"temperature": 0.4, "top_p": 0.55},
    "min-p": {"temperature": 0.7, "min_p": 0.5},
}


@dataclass
class Draw:
    token: int
    reported: float  # The log-probability that came with it.
    tempered: dict  # Token -> probability at the request's temperature.
    allowed: dict  # The same after top-k, top-p and min-p.


def normalised(weights):
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def filtered(tempered, top_k=VOCAB, top_p=1.0, min_p=0.0, **_):
    kept, mass, best = {}, 0.0, max(tempered.values())
    for token in sorted(tempered, key=tempered.get, reverse=True)[:top_k]:
        if mass <= top_p and tempered[token] >= min_p * best:
            kept[token] = tempered[token]
        mass += tempered[token]
    return normalised(kept)


def draws(rig, prompt, reply, settings):
    """All tokens but the first, which prefill drew."""
    scoring = request([*prompt, *reply["output_ids"]], 1) | {
        "logprob_start_len": len(prompt),
        "top_logprobs_num": VOCAB,
    }
    rows = rig.send(scoring)[0]["meta_info"]["input_top_logprobs"][1:]
    found = []
    for (value, token, _), row in zip(
        reply["meta_info"]["output_token_logprobs"][1:], rows, strict=True
    ):
        tempered = normalised({t: math.exp(v / settings["temperature"]) for v, t, _ in row})
        found.append(Draw(token, value, tempered, filtered(tempered, **settings)))
    return found


def deviation(sample, score):
    """How many standard deviations the total of `score(probability, best)` is from its mean."""
    excess = variance = 0.0
    for draw in sample:
        best = max(draw.allowed.values())
        scores = {token: score(p, best) for token, p in draw.allowed.items()}
        mean = sum(p * scores[token] for token, p in draw.allowed.items())
        variance += sum(p * (scores[token] - mean) ** 2 for token, p in draw.allowed.items())
        excess += scores[draw.token] - mean
    return excess / math.sqrt(variance)


def objections(sample):
    if any(draw.token not in draw.allowed for draw in sample):
        return ["a token that the filters exclude"]
    scores = {"best tokens": lambda p, best: p == best, "likelihood": lambda p, _: math.log(p)}
    return [name for name, score in scores.items() if abs(deviation(sample, score)) > LIMIT]


class Sampling:
    @pytest.fixture(scope="class")
    @classmethod
    def samples(cls, running_rig):
        """Each setting's draws, from batches that also hold a greedy request."""
        rig, samples = running_rig, {}
        for batch in (list(SETTINGS)[:2], list(SETTINGS)[2:]):
            requests = [
                request(
                    toy_prompt(70 + len(samples) + at), TOKENS, ignore_eos=True, **SETTINGS[key]
                )
                for at, key in enumerate(batch)
            ]
            *replies, unsampled = rig.send(*requests, greedy(3, 3))
            assert rig.problems([greedy(3, 3)], [unsampled]) == []
            for key, one, reply in zip(batch, requests, replies, strict=True):
                samples[key] = draws(rig, one["input_ids"], reply, SETTINGS[key])
                assert reply["meta_info"]["spec_verify_ct"] < TOKENS - 1, "no draft was accepted"
        return samples

    def test_sampled_tokens_follow_the_targets_distribution(self, samples):
        pooled = [draw for sample in samples.values() for draw in sample]
        for name, sample in {**samples, "pooled": pooled}.items():
            assert objections(sample) == [], name

    def test_a_sampled_token_comes_with_its_tempered_log_probability(self, samples):
        for name, sample in samples.items():
            wanted = [math.log(draw.tempered[draw.token]) for draw in sample]
            reported = [draw.reported for draw in sample]
            assert reported == pytest.approx(wanted, abs=FLOAT32.error), name

    def test_the_distribution_test_rejects_a_greedy_fallback(self, rig):
        sample = []
        for one in (greedy(0, 24), greedy(1), greedy(3)):
            sample += draws(rig, one["input_ids"], rig.plain(one), SETTINGS["top-k"])
        assert "best tokens" in objections(sample)


class Seeds:
    def test_a_seed_gives_the_very_tokens_that_plain_decoding_samples(self, rig):
        seeded = [greedy(1, sampling_seed=5, **each) for each in SETTINGS.values()]
        with rig.leaving_the_chain():
            replies = [rig.agree(one)[0] for one in seeded]
        assert len({tuple(reply["output_ids"]) for reply in replies}) > 1

    def test_a_seeded_reply_does_not_depend_on_its_batch_or_the_budget(self, rig):
        top_k = SETTINGS["top-k"]
        rig.agree(*(greedy(n, 14 - 3 * n, sampling_seed=n, **top_k) for n in range(3)), greedy(3))
