"""Start each arm of a series' sweep in turn, load it, and compare what it says."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from patchkit.errors import CheckFailed
from patchkit.launch.server import Server
from patchkit.launch.sweep import Arm, Json, Request, Sweep
from patchkit.remote.jobs.bench.load import run_round, summarise
from patchkit.remote.jobs.bench.results import Point, Results
from patchkit.remote.jobs.runner import Job
from patchkit.remote.loading import load_by_location
from patchkit.remote.redact import redact
from patchkit.remote.sglang.server import LaunchFailed

TOKENS = {"cpu": 32, "cuda": 256}
CAVEATS = {
    "cpu": "Measured on a CPU: only tokens a step carry over to a GPU. "
    "Speeds, latencies and the recommended flags do not."
}
WARM_UP_TOKENS = 4  # Enough to compile each kernel and to reach every buffer.
# How torch and the releases of SGLang say that memory is short.
_NO_ROOM = re.compile(
    r"(?i)not enough (gpu )?memory|out ?of ?memory|no gpu memory|state cache is too small"
    r"|Error: .*mem.fraction.static"
)


class BenchRequest(NamedTuple):
    results: Results
    asked: Request  # With no tokens, the device's default.
    repeats: int


def run_sweep(job: Job[None], request: BenchRequest) -> Results:
    results, asked, repeats = request
    results.device, results.device_name = job.runtime.device, job.runtime.device_name
    asked = replace(asked, tokens=asked.tokens or TOKENS[results.device])
    series = load_by_location("series_smoke", job.folders["smoke"] / "bench.py")
    sweep: Sweep = series.prepare(job.launch(results.model, results.draft, "bench"), asked)
    results.prompts, results.tokens = len(sweep.prompts), asked.tokens
    results.caveats = list(filter(None, [CAVEATS.get(results.device), sweep.caveat]))
    references: list[Json] = []
    for arm in sweep.arms:
        try:
            with ExitStack() as stack:
                server, most = _start(job, stack, sweep.model, arm, asked.concurrency)
                if most < max(asked.concurrency):
                    results.caveats.append(
                        f"{arm.name} had no memory for more than {most} at once."
                    )
                fitting = replace(asked, concurrency=[n for n in asked.concurrency if n <= most])
                references = references or [sweep.reference(server, p) for p in sweep.prompts]
                for point in _measure(server, sweep, arm, fitting, references, repeats):
                    job.note(f"{arm.name}: measured concurrency {point.concurrency}")
                    results.points.append(point)
        except CheckFailed as error:
            if not references:
                raise
            # One budget that does not fit in memory should not cost the figures of the others.
            results.failures[arm.name] = redact(error.message)
    if not results.problems():
        results.recommended = sweep.recommend(_speeds(results.points, sweep.arms))
    return results


def _speeds(points: Sequence[Point], arms: Sequence[Arm]) -> dict[int, dict[str, float]]:
    """A load that a baseline had no memory for shows no gain, and so is left out."""
    speeds: dict[int, dict[str, float]] = {}
    for point in points:
        speeds.setdefault(point.concurrency, {})[point.arm] = point.tokens_per_second
    baselines = {arm.name for arm in arms if arm.budget is None}
    return {load: each for load, each in speeds.items() if baselines <= each.keys()}


def _start(
    job: Job[None], stack: ExitStack, model: str, arm: Arm, concurrency: Sequence[int]
) -> tuple[Server, int]:
    """The arm's server, and the highest concurrency that it has the memory for."""
    loads = sorted(concurrency)
    while True:
        most = loads.pop()
        job.note(f"{arm.name}: starting the server for {most} at once")
        sizes = arm.sized_for(most) if arm.sized_for else ()
        try:
            return stack.enter_context(job.runtime.server(model, [*sizes, *arm.flags])), most
        except LaunchFailed as error:
            if not (loads and arm.sized_for and _NO_ROOM.search(error.message)):
                raise


def _measure(
    server: Server, sweep: Sweep, arm: Arm, request: Request, references: list[Json], repeats: int
) -> Iterator[Point]:
    for clients in request.concurrency:
        run_round(server, sweep.prompts[:clients], clients, WARM_UP_TOKENS)
        rounds = [run_round(server, sweep.prompts, clients, request.tokens) for _ in range(repeats)]
        compared = [
            (reply.prompt, sweep.compare(reply.tokens, references[reply.prompt]))
            for each in rounds
            for reply in each.replies
        ]
        problems = {f"prompt {at + 1}: {each.problem}" for at, each in compared if each.problem}
        yield Point(
            arm.name,
            arm.budget,
            clients,
            **summarise(rounds),
            replies=len(compared),
            near_ties=sum(each.near_tie for _, each in compared),
            problems=sorted(problems),
        )
