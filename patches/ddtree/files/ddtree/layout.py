"""A draft tree as attention backends read it: positions, a mask, and node links."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .kernels.layout import MaskBuffer, write_layout

if TYPE_CHECKING:
    from .flashinfer import ReplayPlanner
    from .kernels.tree import Tree
    from .recurrent import TreeRecurrence
    from .window import DepthWindow


@dataclass(frozen=True)
class Layout:
    """A chain has only positions, because causal attention serves it."""

    positions: torch.Tensor  # [batch * width]
    mask: torch.Tensor | None = None  # Flat; [width, prefix + width] for each request.
    next_token: torch.Tensor | None = None  # [batch, width]: each node's first child.
    next_sibling: torch.Tensor | None = None  # [batch, width]
    replayable: bool = True  # False if the mask outgrew the CUDA graphs' buffer.


def chain_layout(tree: Tree, prefix_lens: torch.Tensor) -> Layout:
    """The layout of a tree that has no branches."""
    positions = torch.empty_like(tree.depths).view(-1)
    write_layout(tree, prefix_lens, positions=positions)
    return Layout(positions)


class TreeLayout:
    """Lays out the trees of one tier for that tier's attention backend."""

    def __init__(self, width: int, device: torch.device | str) -> None:
        self._width, self._device = width, device
        # Gives the buffer that Triton's graphs read. Writing there saves a copy.
        self.graph_mask: Callable[[], torch.Tensor | None] = lambda: None
        self.window: DepthWindow | None = None
        self.planner: ReplayPlanner | None = None
        self.recurrence: TreeRecurrence | None = None
        self._graph_buffer: MaskBuffer | None = None
        self._own_buffer: MaskBuffer | None = None

    def after_capture(self) -> None:
        if self.planner is not None:
            self.planner.captured = True

    def write(
        self,
        tree: Tree,
        prefix_lens: torch.Tensor,
        prefix_sum: int,
        prefix_lens_cpu: torch.Tensor | None = None,
    ) -> Layout:
        """`prefix_sum` is an upper bound, known on the host, of `prefix_lens.sum()`."""
        if self.planner is not None:
            self.planner.prefix_lens_cpu = prefix_lens_cpu
        batch, width = tree.depths.shape
        positions, next_token, next_sibling = tree.depths.new_empty((3, batch, width))
        positions = positions.view(-1)
        captured = self.graph_mask()
        mask = self._buffer(width * (prefix_sum + batch * width), captured)
        mask.write(
            tree,
            prefix_lens,
            positions=positions,
            next_token=next_token,
            next_sibling=next_sibling,
        )
        if self.window is not None:
            self.window.write(tree, prefix_lens)
        if self.recurrence is not None:
            self.recurrence.follow(tree)
        replayable = captured is None or captured is mask.tensor
        return Layout(positions, mask.tensor, next_token, next_sibling, replayable)

    def _buffer(self, size: int, captured: torch.Tensor | None) -> MaskBuffer:
        if captured is not None and size <= captured.numel():
            if self._graph_buffer is None or self._graph_buffer.tensor is not captured:
                self._graph_buffer = MaskBuffer(captured)
            return self._graph_buffer
        if self._own_buffer is None or self._own_buffer.tensor.numel() < size:
            room = torch.empty(2 * size, dtype=torch.bool, device=self._device)
            self._own_buffer = MaskBuffer(room)
        return self._own_buffer
