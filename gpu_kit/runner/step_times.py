"""Stage 3: `patchkit bench` with dummy weights, and the gain that pays for a tree."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_kit.runner.checks import Failed, RunningCheck
from gpu_kit.runner.scratch import KitFolder
from gpu_kit.runner.shapes import DENSE, HYBRID, Json, Shape, prompt, write_models

PLAIN, DFLASH = "plain", "DFLASH"  # As bench names its baselines.
FLAGS = ["--load-format", "dummy", "--mem-fraction-static", "0.92"]
RESERVE_GIB = 12  # CUDA contexts, graphs, FlashInfer's workspace and one request's cache.


@dataclass(frozen=True)
class Load:
    """One run of bench."""

    shape: Shape
    budgets: tuple[int, ...]
    concurrency: tuple[int, ...]
    context: int = 256  # Short, since the time of a request includes its prefill.
    tokens: int = 192
    repeats: int = 2

    @property
    def name(self) -> str:
        return f"steps-{self.shape.name}-{self.context}"

    def fits(self, gib: float) -> bool:
        """For one request. bench itself leaves out a concurrency that does not fit."""
        return self.shape.weights_gib + RESERVE_GIB <= gib


def plan(device: str, long: bool) -> list[Load]:
    if device == "cpu":
        return [Load(shape.toy(), (5,), (1, 2), 12, 4, 1) for shape in (HYBRID, DENSE)]
    if not long:
        return [Load(shape, (15, 63), (1, 8)) for shape in (HYBRID, DENSE)]
    return [
        Load(shape, budgets, (1, 4, 16, 64), context, 1024, 3)
        for shape, budgets in ((HYBRID, (15, 31, 63)), (DENSE, (15, 31, 63, 127, 255)))
        for context in (256, 8192)
    ]


def measure(scratch: KitFolder, load: Load, flags: Sequence[str], attempt: RunningCheck) -> str:
    folder = scratch.work / load.name
    write_models(folder, load.shape)
    (folder / "prompt.txt").write_text(prompt(load.context))
    options = {
        "python": scratch.venv,
        "model": folder / "target",
        "draft": folder / "draft",
        "prompts": folder / "prompt.txt",
        "budgets": ",".join(map(str, load.budgets)),
        "concurrency": ",".join(map(str, load.concurrency)),
        "tokens": load.tokens,
        "repeats": load.repeats,
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    status, printed = scratch.output(
        attempt, scratch.patchkit("bench", "--json", *words, "--", *flags, *FLAGS)
    )
    if status not in (0, 1) or not printed:
        raise attempt.failure(f"bench ended with exit status {status}")
    return judge(json.loads(printed), scratch.device)


def judge(results: Json, device: str) -> str:
    """Dummy weights make nearly every token a tie, so the answers are left to stage 2."""
    if "points" not in results or results["device"] != device:
        raise Failed(f"bench measured nothing on {device}: {results}")
    if any(point["tokens_per_step"] < 1 for point in results["points"]):
        raise Failed("the replies ended before any decode step")
    figures = [*table(results["points"]), *results["caveats"]]
    if failures := [f"{arm}: {why}" for arm, why in results["failures"].items()]:
        raise Failed("\n".join([*failures, *figures]))
    return "\n".join([f"{len(results['points'])} loads timed", *figures])


def table(points: Sequence[Json]) -> list[str]:
    def milliseconds(point: Json) -> float:
        return 1000 * point["concurrency"] * point["tokens_per_step"] / point["tokens_per_second"]

    times = {(point["concurrency"], point["arm"]): milliseconds(point) for point in points}
    lines = [
        "batch  server      ms a step  break-even against DFLASH  tokens a step to match plain"
    ]
    for (batch, arm), time in sorted(times.items(), key=lambda item: item[0][0]):
        chain, plain = times.get((batch, DFLASH)), times.get((batch, PLAIN))
        gain = f"{time / chain - 1:+.1%}" if chain and arm not in (PLAIN, DFLASH) else ""
        ratio = f"{time / plain:.2f}" if plain and arm != PLAIN else ""
        lines.append(f"{batch:5}  {arm:10}  {time:9.2f}  {gain:>25}  {ratio:>28}".rstrip())
    return lines
