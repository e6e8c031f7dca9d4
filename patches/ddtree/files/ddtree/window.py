"""Sliding-window attention over a tree, for SGLang's Triton backend.

Its kernel measures the window in node indices, and a node's place in the text is its depth. So
the window layers get a mask of their own that holds the window, and the kernel's is turned off.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from .kernels.layout import write_layout
from .kernels.tree import Tree

# Where `extend_attention_fwd` takes the mask and its offsets.
_MASK_ARGUMENT, _OFFSETS_ARGUMENT = 9, 11
# The prefix length that the backend gives the rows which pad a CUDA graph.
_PADDING_PREFIX = 1


class DepthWindow:
    """Takes over the window layers of one backend. Create it before graphs are captured."""

    def __init__(self, backend: Any, width: int, max_batch: int) -> None:
        self.window = backend.sliding_window_size
        self.width = width
        size = (max_batch + 1) * width * (self.window + width)
        self.mask = torch.ones(size, dtype=torch.bool, device=backend.device)
        self.offsets = torch.zeros(max_batch + 1, dtype=torch.int64, device=backend.device)
        self._attend = backend.extend_attention_fwd
        backend.extend_attention_fwd = self._attend_by_depth

    @staticmethod
    def is_needed(backend: Any) -> bool:
        """FlashAttention lists each node's own keys, so its window already counts depth."""
        window = getattr(backend, "sliding_window_size", None) or 0
        return window > 0 and hasattr(backend, "extend_attention_fwd")

    def write(self, tree: Tree, prefix_lens: torch.Tensor) -> None:
        """Write this step's mask in place: [width, visible prefix + width] for each request."""
        batch = len(prefix_lens)
        visible = prefix_lens.clamp(max=self.window)
        # All padding rows share one chain, which follows the last request's mask.
        rows = F.pad(visible, (0, 1), value=_PADDING_PREFIX)
        write_layout(tree, rows, mask=self.mask, window=self.window)
        ends = ((visible + self.width) * self.width).cumsum(0)
        self.offsets[1 : batch + 1] = ends
        self.offsets[batch + 1 :] = ends[-1:]

    def _attend_by_depth(self, *args: Any, sliding_window_size: int = -1, **options: Any) -> Any:
        if sliding_window_size <= 0 or args[_MASK_ARGUMENT] is None:
            return self._attend(*args, sliding_window_size=sliding_window_size, **options)
        if sliding_window_size != self.window:
            raise RuntimeError(
                f"DDTREE serves one sliding window size for each model, and this one has "
                f"{self.window} and {sliding_window_size}. Use --speculative-algorithm DFLASH."
            )
        arguments = list(args)
        arguments[_MASK_ARGUMENT], arguments[_OFFSETS_ARGUMENT] = self.mask, self.offsets
        options.update(skip_prefix_custom_mask=False, window_kv_offsets=None)
        return self._attend(*arguments, sliding_window_size=-1, **options)
