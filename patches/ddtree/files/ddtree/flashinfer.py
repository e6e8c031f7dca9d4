"""Plan a tree's FlashInfer replays with no more waits for the device than the chain's.

Given a mask, FlashInfer's plan reads its packed size back from the device, and SGLang's plan from
host lengths takes none. But the mask has no part in a plan: the captured kernel just reads it from
two buffers. So a replay is planned as the chain's is, and our kernel fills those buffers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .kernels.pack_mask import pack_mask


class ReplayPlans:
    """Takes over the plans of a backend's graphs. Create it once they are captured."""

    def __init__(self, backend: Any, width: int) -> None:
        self._width = width
        self._padding = backend.get_cuda_graph_seq_len_fill_value()
        # The series sets it in the releases whose host lengths are exact.
        self._host_plan = getattr(backend, "ddtree_host_plan", None)
        self.host_prefix_lens: torch.Tensor | None = None
        for wrappers in backend.prefill_cuda_graph_metadata.values():
            for wrapper in wrappers:
                wrapper.begin_forward = partial(self._plan, wrapper, wrapper.begin_forward)

    @staticmethod
    def serves(backend: Any) -> bool:
        """Only FlashInfer's fa2 kernels are known to plan alike with and without a mask.

        A backend with a `dispatch_reason` has a second wrapper, whose lengths are not the host's.
        """
        if not hasattr(backend, "prefill_cuda_graph_metadata"):
            return False
        return backend.prefill_backend == "fa2" and backend.dispatch_reason is None

    def _plan(
        self,
        wrapper: Any,
        plan: Callable[..., None],
        query_starts: torch.Tensor,
        key_starts: torch.Tensor,
        *args: Any,
        custom_mask: torch.Tensor,
        **options: Any,
    ) -> None:
        if self._host_plan is None:
            plan(query_starts, key_starts, *args, **options)
        elif self.host_prefix_lens is None:
            plan(query_starts, key_starts, *args, custom_mask=custom_mask, **options)
            return
        else:
            lengths = self._on_the_host(self.host_prefix_lens, len(key_starts) - 1)
            self._host_plan(wrapper, query_starts, key_starts, *args, **options, **lengths)
        buffers = wrapper._custom_mask_buf, wrapper._mask_indptr_buf
        pack_mask(custom_mask, key_starts, self._width, *buffers)

    def _on_the_host(self, prefix_lens: torch.Tensor, rows: int) -> dict[str, Any]:
        """The lengths of a graph's `rows`, the last of which may pad it."""
        keys = torch.full((rows,), self._padding + self._width, dtype=torch.int32, device="cpu")
        keys[: len(prefix_lens)] = prefix_lens + self._width
        key_starts = keys.new_zeros(rows + 1)
        key_starts[1:] = keys.cumsum(0)
        return {
            "qo_indptr_host": torch.arange(rows + 1, dtype=torch.int32, device="cpu") * self._width,
            "kv_indptr_host": key_starts,
            "kv_lens_host": keys,
            "max_q_len": self._width,
            "max_kv_len": int(keys.max()),
        }
