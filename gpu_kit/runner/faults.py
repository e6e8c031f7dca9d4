"""Faults that are planted in the patched tree. `verify --launch` must fail on each."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from gpu_kit.runner.checks import Failed

PACKAGE = "sglang/srt/speculative/ddtree"


@dataclass(frozen=True)
class Fault:
    name: str
    toy: str
    file: str
    old: str
    new: str

    def plant(self, tree: Path) -> None:
        file = tree / PACKAGE / self.file
        source = file.read_text()
        if source.count(self.old) != 1:
            raise Failed(f"cannot plant the fault: {self.file} must hold {self.old!r} once")
        file.unlink()
        file.write_text(source.replace(self.old, self.new))


# Each keeps every tensor's shape, so that a CUDA graph replays it and only the answers can tell.
_LAYOUT = "Layout(positions, mask.tensor, next_token, next_sibling,"
FAULTS = (
    Fault(
        "mask",
        "dense",
        "layout.py",
        _LAYOUT,
        "Layout(positions, mask.tensor.fill_(1), next_token, next_sibling,",
    ),
    Fault(
        "kv", "dense", "state.py", "self._mover.move(path, ", "self._mover.move(path.clamp(max=0), "
    ),
    Fault(
        "positions",
        "dense",
        "layout.py",
        "Layout(positions, mask.tensor,",
        "Layout(positions.copy_((prefix_lens[:, None] + torch.arange(width).to(positions))"
        ".view(-1)), mask.tensor,",
    ),
    Fault("state", "hybrid", "layout.py", "self.recurrence.follow(tree)", "pass"),
)
