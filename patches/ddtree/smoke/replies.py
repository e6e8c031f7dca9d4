"""Requests to /generate, and whether a reply says what plain decoding says.

Equal tokens are a weak test: a wrong mask leaves half of the outputs unchanged. It moves their
log-probabilities, though, so those are compared too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

Json = dict[str, Any]
RUNNERS_UP = 5
_NEVER = 1e-9  # The chance at which a right sampler may fail a test.


@dataclass(frozen=True)
class Tolerance:
    """What rounding alone explains. A gap between log-probabilities is the gap between logits."""

    error: float  # In one token's log-probability.
    mean_error: float  # Over a reply.
    gap: float  # Between two tokens that may swap places.


FLOAT32 = Tolerance(error=1e-3, mean_error=1e-3, gap=1e-4)
# Logits between 16 and 32, which is where a real model's best ones lie, are 0.125 apart.
BFLOAT16 = Tolerance(error=0.3, mean_error=0.05, gap=0.26)
# A toy's logits are small, and a wrong mask moves them by less than the allowance above.
TOY_BFLOAT16 = Tolerance(error=0.1, mean_error=0.025, gap=0.1)


def tolerance_on(device: str, *, toy: bool) -> Tolerance:
    if device == "cpu":
        return FLOAT32
    return TOY_BFLOAT16 if toy else BFLOAT16


@dataclass(frozen=True)
class Verdict:
    problem: str | None = None
    errors: list[float] = field(default_factory=list)  # One for each log-probability compared.
    near_tie: bool = False  # Two tokens swapped, so the rest could not be compared.
    gap: float = 0.0  # Between those two tokens' logits.


def request(prompt: list[int], tokens: int, **sampling: Any) -> Json:
    """Greedy unless `sampling` says otherwise."""
    return {
        "input_ids": prompt,
        "sampling_params": {"temperature": 0, "max_new_tokens": tokens, **sampling},
        "return_logprob": True,
        "top_logprobs_num": RUNNERS_UP,
    }


def send(server: Any, requests: list[Json]) -> list[Json]:
    """As one batch, so that they are sure to run together. All must have the same keys."""
    if len(requests) == 1:
        return [server.post("/generate", requests[0])]
    return server.post("/generate", {key: [each[key] for each in requests] for key in requests[0]})


def tree_counters(server: Any) -> Json:
    """DDTree's totals since the server started; empty if it does not run DDTree."""
    return server.get("/server_info")["internal_states"][0].get("ddtree") or {}


def judge_tokens(tokens: list[int], plain: Json, tolerance: Tolerance) -> Verdict:
    wanted = plain["output_ids"]
    at = _first_difference(tokens, wanted)
    if at == len(tokens) == len(wanted):
        return Verdict()
    if at in (len(tokens), len(wanted)):
        return Verdict(f"{len(tokens)} tokens came, but plain decoding gives {len(wanted)}")
    best = {token: value for value, token, *_ in plain["meta_info"]["output_top_logprobs"][at]}
    gap = max(best.values()) - best.get(tokens[at], -math.inf)
    if gap <= tolerance.gap:
        return Verdict(near_tie=True, gap=gap)
    rank = f"{gap:.2g} lower" if gap < math.inf else f"outside its best {len(best)}"
    return Verdict(
        f"token {at} is {tokens[at]}, but plain decoding gives {wanted[at]} "
        f"and puts the logit of {tokens[at]} {rank}"
    )


def judge(reply: Json, plain: Json, tolerance: Tolerance) -> Verdict:
    shared = _first_difference(reply["output_ids"], plain["output_ids"])
    scores = _judge_scores(reply, plain["meta_info"]["output_token_logprobs"][:shared], tolerance)
    if scores.problem:
        return scores
    return replace(judge_tokens(reply["output_ids"], plain, tolerance), errors=scores.errors)


def judge_sampled(reply: Json, scored: Json, top_k: int, tolerance: Tolerance) -> Verdict:
    """A reply drawn at temperature 1, against plain decoding's prefill of its prompt and itself."""
    tokens, info = reply["output_ids"], scored["meta_info"]
    wanted = info["input_token_logprobs"][-len(tokens) :]
    verdict = _judge_scores(reply, wanted, tolerance)
    if verdict.problem:
        return verdict
    greedy_chance = 1.0  # That a right sampler draws the best token every time.
    tops = info["input_top_logprobs"][-len(tokens) :]
    for at, ((own, *_), top) in enumerate(zip(wanted, tops, strict=True)):
        allowed = sorted((value for value, *_ in top), reverse=True)[:top_k]
        if own < allowed[-1] - tolerance.gap:
            return replace(verdict, problem=f"token {at} is not among the best {top_k}")
        share = math.exp(allowed[0]) / sum(map(math.exp, allowed))
        greedy_chance = greedy_chance * share if own >= allowed[0] else math.inf
    if greedy_chance < _NEVER:
        return replace(verdict, problem="every token is the likeliest one, so none was sampled")
    return verdict


def _judge_scores(reply: Json, wanted: list[Any], tolerance: Tolerance) -> Verdict:
    """Compare the reply's log-probabilities for as many tokens as `wanted` has."""
    scored = reply["meta_info"].get("output_token_logprobs") or []
    if [entry[1] for entry in scored] != reply["output_ids"]:
        return Verdict("the log-probabilities that came are not those of the tokens that came")
    errors = [
        math.inf if got is None or math.isnan(got) else abs(got - right)  # JSON has null for NaN.
        for (got, *_), (right, *_) in zip(scored, wanted, strict=False)
    ]
    for at, error in enumerate(errors):
        if error > tolerance.error:
            problem = f"the log-probability of token {at} is off plain decoding's by {error:.2g}"
            return Verdict(problem, errors)
    if sum(errors) > tolerance.mean_error * len(errors) + tolerance.error:
        mean = sum(errors) / len(errors)
        problem = f"the log-probabilities are off plain decoding's by {mean:.2g} on average"
        return Verdict(problem, errors)
    return Verdict(errors=errors)


def _first_difference(ours: list[int], theirs: list[int]) -> int:
    differing = (
        at for at, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1
    )
    return next(differing, min(len(ours), len(theirs)))
