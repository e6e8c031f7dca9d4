"""What a series' `smoke/bench.py` hands to `patchkit bench`.

It defines `prepare(launch, request) -> Sweep`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from patchkit.launch.server import Server

Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """What the user asked to measure."""

    budgets: Sequence[int]  # Empty for the series' own choice.
    concurrency: Sequence[int]
    tokens: int
    texts: Sequence[str]  # Empty for the series' own prompts.


@dataclass(frozen=True)
class Arm:
    """One server configuration that the sweep measures. One without a budget is a baseline."""

    name: str
    flags: Sequence[str]
    budget: int | None = None
    # More flags, which size the server for a concurrency. With them, an arm that lacks
    # the memory for one concurrency is still measured at the lower ones.
    sized_for: Callable[[int], Sequence[str]] | None = None


@dataclass(frozen=True)
class Comparison:
    problem: str | None = None
    near_tie: bool = False  # The outputs diverge, but only where rounding explains it.


@dataclass(frozen=True)
class Sweep:
    model: str
    prompts: Sequence[list[int]]
    arms: Sequence[Arm]  # The first gives the output that all must agree with.
    # The first arm's reply to a prompt, with whatever `compare` needs. It is not timed.
    reference: Callable[[Server, list[int]], Json]
    compare: Callable[[list[int], Json], Comparison]
    # Recommends flags, given each arm's tokens per second at each concurrency that fit in memory.
    recommend: Callable[[Mapping[int, Mapping[str, float]]], list[str]]
    caveat: str = ""
