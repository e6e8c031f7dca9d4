"""Run every check and timing on one device, and print what was shown."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from . import timing
from .agreement import CHECKS, Size
from .inputs import Inputs
from .replay import Capture, check_replay


@dataclass(frozen=True)
class Plan:
    checked: Sequence[Size] = (
        Size(batch=1, depth=1, budget=1, vocab=17),
        Size(batch=7, depth=7, budget=33, vocab=49_153),
        Size(batch=1, depth=15, budget=64, vocab=248_320),
        Size(batch=64, depth=15, budget=16, vocab=4_099),
        Size(batch=2, depth=15, budget=257, vocab=151_936),
        Size(batch=2, depth=15, budget=1024, vocab=4_099),
    )
    timed: Sequence[Size] = tuple(
        Size(batch, 15, budget, 151_936)
        for budget in (16, 64, 256)
        for batch in (1, 4, 16, 64)
    )
    rounds: int = 9
    calls: int = 50


def _run_checks(device: str, capture: Capture, plan: Plan) -> list[str]:
    checks = CHECKS | {"graph replay": functools.partial(check_replay, capture=capture)}
    failed = []
    for name, check in checks.items():
        try:
            for size in plan.checked:
                check(Inputs(device), size)
        # A kernel that does not compile or launch has failed too, and the others still count.
        except Exception as error:
            failed.append(name)
            print(
                f"FAILED  {name} at {size}\n{type(error).__name__}: {error}", flush=True
            )
        else:
            print(f"ok      {name}", flush=True)
    return failed


def run(device: str, capture: Capture, plan: Plan) -> bool:
    """Whether every kernel is right and every speed target is met."""
    if failed := _run_checks(device, capture, plan):
        print(f"\nfailed: {', '.join(failed)}. Do not serve DDTree on this device.")
        return False
    print(f"\nTree, mask and walk, a step:\n{timing.HEADER}")
    misses = []
    for size in plan.timed:
        result = timing.measure(Inputs(device), size, capture, plan.rounds, plan.calls)
        misses += result.misses()
        print(result, flush=True)
    if misses:
        print(
            "\nThe kernels are right, but miss their speed target at",
            *misses,
            sep="\n  ",
        )
    else:
        print(
            "\npassed: the kernels are right, replay in a graph and meet their speed target."
        )
    return not misses
