"""The figures of a sweep, as results.json stores them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

CPU_CAVEAT = (
    "Measured on a CPU: only tokens a step carry over to a GPU. "
    "Speeds, latencies and the recommended flags do not."
)


@dataclass(frozen=True)
class Point:
    """One server at one concurrency. Latencies are seconds for a whole request."""

    arm: str
    budget: int | None
    concurrency: int
    tokens_per_step: float
    tokens_per_second: float
    tokens_per_second_by_repeat: list[float]
    latency_median: float
    latency_p95: float
    replies: int
    near_ties: int
    problems: list[str]


@dataclass(frozen=True)
class Results:
    series: str
    sglang: str
    host: str | None
    device: str
    device_name: str
    model: str | None
    draft: str | None
    flags: list[str]
    prompts: int
    tokens: int
    points: list[Point]
    failures: dict[str, str]  # Arm -> why its server did not finish.
    recommended: list[str] | None
    caveats: list[str]
    format: int = 1

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Results:
        points: Any = [Point(**point) for point in fields["points"]]
        return cls(**fields | {"points": points})

    def problems(self) -> list[str]:
        found = [f"{arm}: {why}" for arm, why in self.failures.items()]
        for point in self.points:
            place = f"{point.arm} at concurrency {point.concurrency}"
            found += [f"{place}, {problem}" for problem in point.problems]
        return found
