"""What tree, mask and walk cost a step, beside a heap on the host that builds only the tree."""

import statistics
import time
from typing import NamedTuple

import torch

from .. import layout, top_k, tree, walk
from .agreement import Size
from .inputs import Inputs
from .replay import Capture, Step

TARGET_SHARE = 0.1
TARGET_BUDGET, TARGET_MICROSECONDS = 63, 100.0

HEADER = "batch  budget  device us  launched us  host heap us  share  top-k us"


class Timing(NamedTuple):
    """Medians, in microseconds."""

    size: Size
    device: float  # Replayed from a graph, so without Python's cost of launching.
    launched: float  # Launched from Python, one step after another.
    host_heap: float  # With its copies to the host and back.
    top_k: float  # Replayed; either builder needs it.

    def misses(self) -> list[str]:
        where = f"batch {self.size.batch}, budget {self.size.budget}"
        misses = []
        if self.device > TARGET_SHARE * self.host_heap:
            misses.append(f"{where}: over {TARGET_SHARE:.0%} of the host heap's time")
        if self.size.budget == TARGET_BUDGET and self.device >= TARGET_MICROSECONDS:
            misses.append(f"{where}: not under {TARGET_MICROSECONDS:.0f} us")
        return misses

    def __str__(self) -> str:
        return (
            f"{self.size.batch:5}  {self.size.budget:6}  {self.device:9.1f}  {self.launched:11.1f}"
            f"  {self.host_heap:12.1f}  {self.device / self.host_heap:5.1%}  {self.top_k:8.1f}"
        )


def microseconds(step: Step, device: str, rounds: int, calls: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    samples = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples) * 1e6


def measure(
    inputs: Inputs, size: Size, capture: Capture, rounds: int, calls: int
) -> Timing:
    """Take the median of `rounds`, each of `calls` steps on the device or of one on the host."""
    prefix, width = 2048, size.budget + 1
    logits = inputs.logits(size.depth, size.vocab).bfloat16().repeat(size.batch, 1)
    candidates = inputs.candidates(size.batch, size.depth, size.budget)
    picks = inputs.picks(tree.build_tree_reference(*candidates, size.budget))
    prefix_lens, positions = (
        picks.new_full((size.batch,), prefix),
        torch.empty_like(picks),
    )
    mask = layout.MaskBuffer(
        picks.new_empty(picks.numel() * (prefix + width), dtype=torch.bool)
    )

    def step() -> None:
        trees = tree.build_tree(*candidates, size.budget)
        mask.write(trees, prefix_lens, positions=positions)
        walk.walk(trees, picks)

    def timed(work: Step, calls: int = calls) -> float:
        return microseconds(work, inputs.device, rounds, calls)

    step()  # The first step has no mask to erase, so it leaves one kernel uncompiled.
    return Timing(
        size,
        device=timed(capture(step)),
        launched=timed(step),
        host_heap=timed(
            lambda: tree.build_tree_reference(*candidates, size.budget), calls=1
        ),
        top_k=timed(capture(lambda: top_k.top_log_probs(logits, size.budget))),
    )
