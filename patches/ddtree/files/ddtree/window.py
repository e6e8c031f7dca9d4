"""Sliding-window attention over a tree, for SGLang's Triton backend.

Its kernel measures the window in node indices, but a node's place in the text is its
depth. So window layers get a mask that holds the window, and the kernel's is left off.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from .kernels.layout import write_layout
from .kernels.tree import Tree

# The prefix length that the backend gives the rows which pad a CUDA graph.
_PADDING_PREFIX = 1


class DepthWindow:
    """TritonAttnBackend's `tree_window`. Graphs capture its two buffers."""

    def __init__(
        self, size: int, width: int, max_batch: int, device: torch.device | str
    ) -> None:
        self._size, self._width = size, width
        cells = (max_batch + 1) * width * (size + width)
        self._mask = torch.ones(cells, dtype=torch.bool, device=device)
        self._offsets = torch.zeros(max_batch + 1, dtype=torch.int64, device=device)

    def write(self, tree: Tree, prefix_lens: torch.Tensor) -> None:
        """Write this step's mask: [width, visible prefix + width] for each request."""
        batch = len(prefix_lens)
        visible = prefix_lens.clamp(max=self._size)
        # All padding rows share one chain, which follows the last request's mask.
        rows = F.pad(visible, (0, 1), value=_PADDING_PREFIX)
        write_layout(tree, rows, mask=self._mask, window=self._size)
        ends = ((visible + self._width) * self._width).cumsum(0)
        self._offsets[1 : batch + 1] = ends
        self._offsets[batch + 1 :] = ends[-1:]

    def buffers(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The mask, and each request's offset in it."""
        return self._mask, self._offsets
