"""The outcome of one of `verify`'s checks, which are called rungs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

STATIC = ("compile", "names", "structure")
LAUNCH = ("import", "arguments", "start", "smoke")


@dataclass
class Rung:
    """One check's result. Any `problems` fail it; `notes` say what it could not check."""

    name: str
    status: str = "passed"  # Or "failed", or "skipped".
    detail: str = ""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    series: str | None = None  # Whose smoke test it belongs to.

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    def skip(self, why: str) -> None:
        self.status, self.detail = "skipped", why


@contextmanager
def timed_rung(name: str, series: str | None = None) -> Iterator[Rung]:
    """Time a rung, and fail it if it ends with problems."""
    rung, started = Rung(name, series=series), time.monotonic()
    yield rung
    rung.seconds = round(time.monotonic() - started, 2)
    if rung.problems:
        rung.status = "failed"


def not_reached(names: Sequence[str]) -> list[Rung]:
    return [Rung(name, "skipped", "not reached") for name in names]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
