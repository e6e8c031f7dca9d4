"""The attention buffers that the tiers which verify trees share.

SGLang would give each tier's backend a mask and a page table that hold a whole context
for every node. But one tier runs at a time and a request's nodes share one prefix, so
all tiers use one mask and one table.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import torch

from .compat.graph_mask import set_graph_mask
from .kernels.layout import MaskBuffer
from .tier_memory import BufferSizes
from .tiers import request_pool

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.model_executor.model_runner import ModelRunner

    from .settings import SpecArgs


class TierBuffers:
    """The `tier_buffers` of the backends that verify trees. Graphs capture them."""

    def __init__(self, runner: ModelRunner, args: SpecArgs, backend: str) -> None:
        requests, context = request_pool(runner).size, runner.model_config.context_len
        self.backend = backend
        self._sizes = BufferSizes.of(args, backend, requests, context)
        self._device = runner.device

    def page_table(self, max_batch: int) -> torch.Tensor:
        """For the backend's `kv_indices_buf`."""
        return self._page_table[: self._sizes.page_table(max_batch)]

    def share_mask(self, backend: AttentionBackend) -> None:
        """Replace the mask that the backend has just allocated for its graphs."""
        if self.backend == "flashinfer":
            backend.cuda_graph_custom_mask = self._packed_mask  # type: ignore[attr-defined]
        else:
            set_graph_mask(backend, self._mask)

    @cached_property
    def mask(self) -> MaskBuffer:
        """Ask for it once all graphs are captured, since a capture writes to it."""
        return MaskBuffer(self._mask)

    @cached_property
    def _mask(self) -> torch.Tensor:
        dtype = torch.uint8 if self.backend == "triton" else torch.bool
        return torch.ones(self._sizes.mask, dtype=dtype, device=self._device)

    @cached_property
    def _packed_mask(self) -> torch.Tensor:
        size = self._sizes.packed_mask
        return torch.zeros(size, dtype=torch.uint8, device=self._device)

    @cached_property
    def _page_table(self) -> torch.Tensor:
        dtype = torch.int64 if self.backend == "triton" else torch.int32
        size = self._sizes.page_table(self._sizes.requests)
        return torch.zeros(size, dtype=dtype, device=self._device)
