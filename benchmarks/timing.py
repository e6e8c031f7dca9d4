"""Time two commands in turn, so that both meet the same machine."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Words = Sequence[str | Path]
BIN = Path(sys.executable).parent


@dataclass(frozen=True)
class Side:
    command: Words
    before: Callable[[], object] = lambda: None
    """Untimed, before each run."""
    excluded: Callable[[str], float] = lambda output: 0.0
    """Seconds of the run that do not count, read from its output."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    peer_name: str
    ours: Side
    peer: Side
    most_runs: int | None = None


@dataclass(frozen=True)
class Result:
    job: Benchmark
    seconds: float
    peer_seconds: float
    megabytes: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.peer_seconds


def patchkit(workspace: Path, *arguments: str | Path) -> Words:
    return [BIN / "patchkit", "-C", workspace, *arguments]


def run(command: Words) -> tuple[float, float, str]:
    """Seconds, the peak megabytes of the largest process, and the output. It must succeed."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{output.read()}{errors.read()}")
        return seconds, usage.ru_maxrss / 1000, output.read()


def measure(job: Benchmark, runs: int) -> Result:
    """The medians of `runs` runs of each side."""
    times: tuple[list[float], list[float]] = ([], [])
    peak = 0.0
    for _ in range(min(runs, job.most_runs or runs)):
        for side, taken in zip((job.ours, job.peer), times, strict=True):
            side.before()
            seconds, megabytes, output = run(side.command)
            taken.append(seconds - side.excluded(output))
            peak = max(peak, megabytes) if side is job.ours else peak
    return Result(job, statistics.median(times[0]), statistics.median(times[1]), peak)
