"""A tree as SGLang's attention backends read it: positions, mask, child and sibling links."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .flashinfer import ReplayPlans
from .kernels.layout import MaskBuffer, write_layout
from .kernels.tree import Tree
from .window import DepthWindow


def leaf_backends(backend: Any) -> Iterator[Any]:
    """The backends that run a verify step's kernels, inside any that only dispatch to them."""
    if "linear_attn_backend" in vars(backend):
        yield from leaf_backends(backend.full_attn_backend)
        yield backend.linear_attn_backend
    elif hasattr(backend, "_select_backend"):  # One backend for prefill and one for decoding.
        from sglang.srt.model_executor.forward_batch_info import ForwardMode

        yield from leaf_backends(backend._select_backend(ForwardMode.TARGET_VERIFY))
    else:
        yield backend


@dataclass(frozen=True)
class Layout:
    """A chain has positions only: the backends' causal path serves it."""

    positions: torch.Tensor  # [batch * width]
    mask: torch.Tensor | None = None  # Flat; [width, prefix + width] for each request.
    next_token: torch.Tensor | None = None  # [batch, width]
    next_sibling: torch.Tensor | None = None  # [batch, width]
    replayable: bool = True  # False if the mask outgrew the buffer that the graphs read.


def chain_layout(tree: Tree, prefix_lens: torch.Tensor) -> Layout:
    """The layout of a tree that has no branches."""
    positions = torch.empty_like(tree.depths).view(-1)
    write_layout(tree, prefix_lens, positions=positions)
    return Layout(positions)


class TreeLayout:
    """Lays out trees of one width for one backend. Create it before graphs are captured."""

    def __init__(self, backend: Any, width: int, max_batch: int, device: Any) -> None:
        self._leaves = list(leaf_backends(backend))
        self._windows = [
            DepthWindow(leaf, width, max_batch)
            for leaf in self._leaves
            if DepthWindow.is_needed(leaf)
        ]
        self._width, self._device = width, device
        self._masks: dict[str, MaskBuffer] = {}
        self._plans: list[ReplayPlans] = []

    def after_capture(self) -> None:
        flashinfer = filter(ReplayPlans.serves, self._leaves)
        self._plans = [ReplayPlans(leaf, self._width) for leaf in flashinfer]

    def write(
        self,
        tree: Tree,
        prefix_lens: torch.Tensor,
        prefix_sum: int,
        host_prefix_lens: torch.Tensor | None = None,
    ) -> Layout:
        """`prefix_sum` is the sum of `prefix_lens`, or more, known without asking the device."""
        for plans in self._plans:
            plans.host_prefix_lens = host_prefix_lens
        batch, width = tree.depths.shape
        positions, next_token, next_sibling = tree.depths.new_empty((3, batch, width))
        positions = positions.view(-1)
        mask = self._mask_of_size(width * (prefix_sum + batch * width))
        mask.write(
            tree, prefix_lens, positions=positions, next_token=next_token, next_sibling=next_sibling
        )
        for window in self._windows:
            window.write(tree, prefix_lens)
        captured = self._captured_mask()
        replayable = captured is None or captured is mask.tensor
        return Layout(positions, mask.tensor, next_token, next_sibling, replayable)

    def _mask_of_size(self, size: int) -> MaskBuffer:
        captured = self._captured_mask()
        if captured is not None and size <= captured.numel():
            if "captured" not in self._masks or self._masks["captured"].tensor is not captured:
                self._masks["captured"] = MaskBuffer(captured)
            return self._masks["captured"]
        if "own" not in self._masks or self._masks["own"].tensor.numel() < size:
            room = torch.empty(2 * size, dtype=torch.bool, device=self._device)
            self._masks["own"] = MaskBuffer(room)
        return self._masks["own"]

    def _captured_mask(self) -> torch.Tensor | None:
        """The buffer that Triton's graphs read. Writing there saves a copy of the whole mask.

        FlashInfer has a buffer of the same name, which holds packed bits.
        """
        for leaf in self._leaves:
            if hasattr(leaf, "extend_attention_fwd"):
                if (verify_mask := getattr(leaf, "verify_mask", None)) is not None:
                    return verify_mask.buffer
                return getattr(leaf, "cuda_graph_custom_mask", None)
        return None
