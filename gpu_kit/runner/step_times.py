"""Stage 3: the time of a decode step with dummy weights, and the gain that pays for a tree."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from gpu_kit.runner.checks import Check, Failed, RunningCheck
from gpu_kit.runner.scratch import KitFolder
from gpu_kit.runner.shapes import DENSE, HYBRID, Json, Shape

PLAIN, DFLASH = "plain", "dflash"
RESERVE_GIB = 7  # CUDA contexts, graphs, FlashInfer's workspace and a prefill's activations.


@dataclass(frozen=True)
class Steps:
    """How many decode steps are run first, timed, and then profiled."""

    warm: int
    timed: int
    profiled: int


@dataclass(frozen=True)
class TimingGrid:
    """One server, and the batch sizes and context lengths at which it is timed."""

    shape: Shape
    method: str | int  # PLAIN, DFLASH or a tree's budget.
    points: tuple[tuple[int, int], ...]  # Batch size and context length.
    steps: Steps

    @property
    def label(self) -> str:
        return self.method if isinstance(self.method, str) else f"tree-{self.method}"

    @property
    def rows(self) -> int:
        if isinstance(self.method, int):
            return max(self.method + 1, self.shape.block)
        return 1 if self.method == PLAIN else self.shape.block

    @property
    def new_tokens(self) -> int:
        """Enough that no request ends early, even if every draft token is accepted."""
        return (self.steps.warm + self.steps.timed + self.steps.profiled + 4) * self.shape.block

    @property
    def batch(self) -> int:
        return max(batch for batch, _ in self.points)

    def length(self, context: int) -> int:
        return context + self.new_tokens + 2 * self.rows + 64

    @property
    def tokens(self) -> int:
        return max(batch * self.length(context) for batch, context in self.points)

    def fitted(self, gib: float) -> TimingGrid:
        """Without the points for which the card has no room, the smallest loads first."""
        kept: tuple[tuple[int, int], ...] = ()
        tree = isinstance(self.method, int)
        for point in sorted(self.points):
            wider = replace(self, points=(*kept, point))
            needed = self.shape.gib_needed(wider.batch, wider.tokens, self.rows, tree=tree)
            if needed + RESERVE_GIB <= gib:
                kept = wider.points
        return replace(self, points=kept)

    def flags(self, models: Path) -> list[str]:
        batches = " ".join(map(str, sorted({batch for batch, _ in self.points})))
        words = f"""--load-format dummy --disable-radix-cache --mem-fraction-static 0.95
            --max-running-requests {self.batch} --max-mamba-cache-size {self.batch}
            --max-total-tokens {self.tokens} --cuda-graph-bs {batches}
            --context-length {max(self.length(context) for _, context in self.points)}"""
        if self.method == PLAIN:
            return words.split()
        words += f" --speculative-algorithm {'DFLASH' if self.method == DFLASH else 'DDTREE'}"
        if isinstance(self.method, int):
            words += f" --speculative-ddtree-budget {self.method}"
            words += " --speculative-ddtree-schedule fixed"
        return [*words.split(), "--speculative-draft-model-path", str(models / "draft")]

    def order(self, folder: Path, flags: Sequence[str]) -> Json:
        """What scripts/time_steps.py is told."""
        return {
            "folder": str(folder),
            "configs": {"target": self.shape.target_config(), "draft": self.shape.draft_config()},
            "flags": [*flags, *self.flags(folder)],
            "points": self.points,
            "new_tokens": self.new_tokens,
            "steps": vars(self.steps),
            "tree": isinstance(self.method, int),
        }


def plan(device: str, long: bool) -> list[TimingGrid]:
    """Most important first: a tree means nothing without DFLASH to compare it with."""
    if device == "cpu":
        steps = Steps(1, 2, 1)
        sweeps = _sweeps(HYBRID.toy(), [5], [1], [12], steps)
        sweeps += _sweeps(DENSE.toy(), [5], [1, 2], [12], steps)
    elif long:
        loads = ([1, 4, 16, 64], [1024, 8192, 32768], Steps(8, 60, 5))
        sweeps = _sweeps(HYBRID, [15, 31, 63], *loads)
        sweeps += _sweeps(DENSE, [15, 31, 63, 127, 255, 1023], *loads)
    else:
        steps = Steps(5, 20, 3)
        sweeps = _sweeps(HYBRID, [15], [1, 4], [1024, 8192], steps)
        sweeps += _sweeps(DENSE, [63, 15], [1, 8], [1024, 8192], steps)
    return sorted(sweeps, key=lambda sweep: sweep.method == PLAIN)


def _sweeps(
    shape: Shape, budgets: list[int], batches: list[int], contexts: list[int], steps: Steps
) -> list[TimingGrid]:
    methods: list[str | int] = [DFLASH, *budgets, PLAIN]
    return [
        TimingGrid(shape, method, tuple(product(batches, contexts)), steps) for method in methods
    ]


class StepTimes:
    """The checks of stage 3, and the table of what they have measured so far."""

    def __init__(self, scratch: KitFolder, sweeps: Sequence[TimingGrid], gib: float) -> None:
        self._scratch, self._wanted = scratch, sweeps
        self.sweeps = [fitted for sweep in sweeps if (fitted := sweep.fitted(gib)).points]

    def folder(self, sweep: TimingGrid) -> Path:
        return self._scratch.work / f"steps-{sweep.shape.name}-{sweep.label}"

    def measure(
        self,
        attempt: RunningCheck,
        sweep: TimingGrid,
        flags: Sequence[str],
        others: Sequence[Check],
    ) -> str:
        """The server does its imports at once, and takes the GPU when `others` have ended."""
        scratch, folder = self._scratch, self.folder(sweep)
        folder.mkdir()
        (folder / "order.json").write_text(json.dumps(sweep.order(folder, flags)))
        command = scratch.script("time_steps", scratch.tree, scratch.device, folder / "order.json")
        with attempt.start(command, scratch.environ, scratch.work) as process:
            attempt.wait_for(others)
            (folder / "go").touch()
            if status := attempt.finish(process):
                raise attempt.failure(f"exit status {status}")
        results = self._results(sweep).values()
        if len(results) != len(sweep.points):
            raise Failed(f"only {len(results)} of {len(sweep.points)} loads were timed")
        if scratch.device == "cuda" and not all(result["graphs"] for result in results):
            raise Failed("the profiler saw no graph replay: graphs are off, or it cannot see CUDA")
        return " ".join(flags[:2]) + ", " + ", ".join(f"{each['ms']:.2f} ms" for each in results)

    def _results(self, sweep: TimingGrid) -> dict[tuple[int, int], Json]:
        files = {point: self.folder(sweep) / "{}x{}.json".format(*point) for point in sweep.points}
        return {at: json.loads(file.read_bytes()) for at, file in files.items() if file.exists()}

    def table(self) -> str:
        measured = {
            (sweep.shape.name, *point, sweep.label): result
            for sweep in self.sweeps
            for point, result in self._results(sweep).items()
        }
        if not measured:
            return ""
        return "\n\n".join(filter(None, [table(measured), self.left_out()]))

    def left_out(self) -> str:
        kept = {(sweep.shape, sweep.method): sweep.points for sweep in self.sweeps}
        lines = [
            f"- {sweep.shape.name}, {sweep.label}: " + ", ".join(f"{b} x {c}" for b, c in points)
            for sweep in self._wanted
            if (points := sorted({*sweep.points} - {*kept.get((sweep.shape, sweep.method), ())}))
        ]
        heading = "Left out for lack of GPU memory (batch x context):\n"
        return "\n".join([heading, *lines]) if lines else ""


def table(measured: dict[tuple[str, int, int, str], Json]) -> str:
    """From results by model, batch size, context length and method."""
    lines = [
        "| model | batch | context | method | ms a step | quartiles | break-even against DFLASH "
        "| tokens a step to match plain | synchronisations | kernel launches | graph replays |",
        "|---" * 11 + "|",
    ]
    for key in sorted(measured, key=lambda key: (*key[:3], len(key[3]), key[3])):
        result, method = measured[key], key[3]
        chain, plain = (measured.get((*key[:3], baseline)) for baseline in (DFLASH, PLAIN))
        is_tree = method not in (PLAIN, DFLASH)
        cells = [
            *key,
            f"{result['ms']:.2f}",
            "{:.2f} to {:.2f}".format(*result["quartiles"]),
            f"{result['ms'] / chain['ms'] - 1:+.1%}" if chain and is_tree else "",
            f"{result['ms'] / plain['ms']:.2f}" if plain and method != PLAIN else "",
            *(f"{result[count]:.1f}" for count in ("synchronisations", "launches", "graphs")),
        ]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    lines += [
        "",
        "A tree is faster than DFLASH once its tokens a step exceed DFLASH's by the break-even "
        "gain. Times are medians. The last three columns are the profiler's counts for one step.",
    ]
    return "\n".join(lines)
