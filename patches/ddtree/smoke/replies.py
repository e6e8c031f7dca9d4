"""Requests to /generate, and whether a reply says what plain decoding says.

Equal tokens are a weak test: a wrong mask leaves half of the outputs unchanged. It moves their
log-probabilities, though, so those are compared too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
RUNNERS_UP = 5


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
        return Verdict(near_tie=True)
    rank = f"{gap:.2g} lower" if gap < math.inf else f"outside its best {len(best)}"
    return Verdict(
        f"token {at} is {tokens[at]}, but plain decoding gives {wanted[at]} "
        f"and puts the logit of {tokens[at]} {rank}"
    )


def judge(reply: Json, plain: Json, tolerance: Tolerance) -> Verdict:
    tokens = reply["output_ids"]
    scored = reply["meta_info"].get("output_token_logprobs") or []
    if [entry[1] for entry in scored] != tokens:
        return Verdict("the log-probabilities that came are not those of the tokens that came")
    shared = _first_difference(tokens, plain["output_ids"])
    pairs = zip(scored[:shared], plain["meta_info"]["output_token_logprobs"], strict=False)
    errors = []
    for at, ((got, *_), (wanted, *_)) in enumerate(pairs):
        errors.append(math.inf if got is None else abs(got - wanted))  # JSON has no NaN.
        if not errors[-1] <= tolerance.error:
            return Verdict(
                f"the log-probability of token {at} is off plain decoding's by {errors[-1]:.2g}"
            )
    if sum(errors) > tolerance.mean_error * len(errors) + tolerance.error:
        mean = sum(errors) / len(errors)
        return Verdict(f"the log-probabilities are off plain decoding's by {mean:.2g} on average")
    verdict = judge_tokens(tokens, plain, tolerance)
    return Verdict(verdict.problem, errors, verdict.near_tie)


def _first_difference(ours: list[int], theirs: list[int]) -> int:
    differing = (
        at for at, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1
    )
    return next(differing, min(len(ours), len(theirs)))
