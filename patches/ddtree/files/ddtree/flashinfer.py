"""Plan a tree's CUDA graph replay on FlashInfer with no added synchronization.

Given a mask, FlashInfer's `plan` reads the mask's packed size back from the device.
But the mask has no part in the plan itself: the captured kernel only reads it from two
buffers. So a replay is planned as DFLASH's is, and `pack_mask` fills those buffers.

From 0.5.23 SGLang's `fast_prefill_plan` can pack a mask too (`pack_verify_mask.py`).
It needs the host's lengths and uploads the offsets. `pack_mask` works from the device's
lengths in one launch, so it also serves the releases whose host lengths lag.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from .kernels.pack_mask import pack_mask
from .tier_memory import workspace_bytes

if TYPE_CHECKING:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    from sglang.srt.layers.attention.flashinfer_backend import FlashInferAttnBackend


class ReplayPlanner:
    """FlashInferAttnBackend asks this, its `tree_planner`, how to plan a step."""

    def __init__(
        self,
        width: int,
        padding_len: int,
        host_plan: Callable[..., None] | None,
    ) -> None:
        """`padding_len` is the prefix length of the rows that pad a graph."""
        self._width = width
        self._padding_len = padding_len
        self._host_plan = host_plan
        self._workspace: torch.Tensor | None = None
        self.captured = False
        self.prefix_lens_cpu: torch.Tensor | None = None

    @staticmethod
    def serves(backend: FlashInferAttnBackend) -> bool:
        """Only the fa2 kernels are known to plan alike with and without a mask.

        A backend with a `dispatch_reason` has a second wrapper, for a sliding window
        or cross-attention, whose lengths are not the prefix lengths.
        """
        return backend.prefill_backend == "fa2" and backend.dispatch_reason is None

    def plan_for(
        self, wrapper: BatchPrefillWithPagedKVCacheWrapper
    ) -> Callable[..., None]:
        """What to call for `wrapper.begin_forward`."""
        if not wrapper.is_cuda_graph_enabled:
            return wrapper.begin_forward
        plan = self._plan_replay if self.captured else self._plan_capture
        return partial(plan, wrapper)

    def _plan_capture(
        self, wrapper: BatchPrefillWithPagedKVCacheWrapper, *args: Any, **options: Any
    ) -> None:
        """FlashInfer's own plan, in a larger workspace if SGLang's is too small."""
        qo_indptr, _, _, _, heads, kv_heads, head_size, *_ = args
        batch = len(qo_indptr) - 1
        size = workspace_bytes(batch, self._width, heads, kv_heads, head_size)
        if size > wrapper._float_workspace_buffer.nbytes:
            # The largest batch is captured first, and the others share its workspace.
            if self._workspace is None or size > self._workspace.nbytes:
                self._workspace = qo_indptr.new_empty(size, dtype=torch.uint8)
            integers = wrapper._int_workspace_buffer
            wrapper.reset_workspace_buffer(self._workspace, integers)
        wrapper.begin_forward(*args, **options)

    def _plan_replay(
        self,
        wrapper: BatchPrefillWithPagedKVCacheWrapper,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        *args: Any,
        custom_mask: torch.Tensor,
        **options: Any,
    ) -> None:
        args = (qo_indptr, kv_indptr, *args)
        if self._host_plan is None:
            wrapper.begin_forward(*args, **options)
        elif self.prefix_lens_cpu is None:
            wrapper.begin_forward(*args, custom_mask=custom_mask, **options)
            return
        else:
            lengths = self._host_lengths(self.prefix_lens_cpu, len(kv_indptr) - 1)
            self._host_plan(wrapper, *args, **options, **lengths)
        buffers = wrapper._custom_mask_buf, wrapper._mask_indptr_buf
        pack_mask(custom_mask, kv_indptr, self._width, *buffers)

    def _host_lengths(
        self, prefix_lens: torch.Tensor, rows: int
    ) -> dict[str, torch.Tensor | int]:
        """The lengths of a graph's `rows`, the last of which may be padding."""
        padding = self._padding_len + self._width
        kv_lens = torch.full((rows,), padding, dtype=torch.int32, device="cpu")
        kv_lens[: len(prefix_lens)] = prefix_lens + self._width
        kv_indptr = kv_lens.new_zeros(rows + 1)
        kv_indptr[1:] = kv_lens.cumsum(0)
        row_starts = torch.arange(rows + 1, dtype=torch.int32, device="cpu")
        return {
            "qo_indptr_host": row_starts * self._width,
            "kv_indptr_host": kv_indptr,
            "kv_lens_host": kv_lens,
            "max_q_len": self._width,
            "max_kv_len": int(kv_lens.max()),
        }
