"""A draft tree as attention backends read it: positions, a mask, and node links."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .kernels.layout import write_layout

if TYPE_CHECKING:
    from .flashinfer import ReplayPlanner
    from .kernels.tree import Tree
    from .recurrent import TreeRecurrence
    from .tier_buffers import TierBuffers
    from .window import DepthWindow


@dataclass(frozen=True)
class Layout:
    """A chain has only positions, because causal attention serves it."""

    positions: torch.Tensor  # [batch * width]
    mask: torch.Tensor | None = None  # Flat; [width, prefix + width] for each request.
    next_token: torch.Tensor | None = None  # [batch, width]: each node's first child.
    next_sibling: torch.Tensor | None = None  # [batch, width]


def chain_layout(tree: Tree, prefix_lens: torch.Tensor) -> Layout:
    """The layout of a tree that has no branches."""
    positions = torch.empty_like(tree.depths).view(-1)
    write_layout(tree, prefix_lens, positions=positions)
    return Layout(positions)


class TreeLayout:
    """Lays out the trees of one tier for that tier's attention backend."""

    def __init__(self, buffers: TierBuffers) -> None:
        self._buffers = buffers
        self.window: DepthWindow | None = None
        self.planner: ReplayPlanner | None = None
        self.recurrence: TreeRecurrence | None = None

    def after_capture(self) -> None:
        if self.planner is not None:
            self.planner.captured = True

    def write(
        self,
        tree: Tree,
        prefix_lens: torch.Tensor,
        prefix_lens_cpu: torch.Tensor | None = None,
    ) -> Layout:
        if self.planner is not None:
            self.planner.prefix_lens_cpu = prefix_lens_cpu
        batch, width = tree.depths.shape
        positions, next_token, next_sibling = tree.depths.new_empty((3, batch, width))
        positions = positions.view(-1)
        mask = self._buffers.mask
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
        return Layout(positions, mask.tensor, next_token, next_sibling)
