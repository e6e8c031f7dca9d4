"""Attention metadata for a drafter's sliding layers, before SGLang had any (0.5.14).

The Triton and FlashAttention backends serve a window in a verify pass as they stand.
The FlashInfer backend does so only for prefill and decode.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.layers.attention.utils import create_flashinfer_kv_indices_triton

if TYPE_CHECKING:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    from sglang.srt.layers.attention.flashinfer_backend import (
        FlashInferIndicesUpdaterPrefill,
    )
    from sglang.srt.model_executor.model_runner import ModelRunner


def is_sliding_drafter(model_runner: ModelRunner) -> bool:
    return bool(
        model_runner.is_draft_worker
        and model_runner.spec_algorithm.is_dflash()
        and model_runner.sliding_window_size is not None
    )


def window_graph_indices(
    stock: torch.Tensor, window: int, max_bs: int, max_num_tokens: int
) -> torch.Tensor:
    """The sliding layers' page table under CUDA graphs.

    SGLang would size it for whole contexts: 0.75 GiB for 48 requests of 256k tokens.
    """
    return stock.new_zeros(max_bs * window + max_num_tokens)


def plan_draft_block(
    updater: FlashInferIndicesUpdaterPrefill,
    wrappers: list[BatchPrefillWithPagedKVCacheWrapper],
    req_pool_indices: torch.Tensor,
    prefix_lens: torch.Tensor,
    prefix_lens_sum: int,
    block_size: int,
) -> None:
    """Plan FlashInfer's two wrappers, for the sliding and the full layers."""
    batch, window = len(prefix_lens), updater.sliding_window_size
    assert window is not None
    device = prefix_lens.device
    qo_indptr = torch.arange(
        0, (batch + 1) * block_size, block_size, dtype=torch.int32, device=device
    )
    # The host's upper bound on each total spares a host-device synchronisation.
    views = (
        (prefix_lens.clamp(max=window), min(prefix_lens_sum, batch * window), window),
        (prefix_lens, prefix_lens_sum, -1),
    )
    for wrapper, (visible, at_most, window_left) in zip(wrappers, views, strict=True):
        kv_lens = visible + block_size
        kv_indptr = torch.zeros(batch + 1, dtype=torch.int32, device=device)
        kv_indptr[1:] = kv_lens.cumsum(0)
        kv_indices = torch.empty(
            at_most + batch * block_size, dtype=torch.int32, device=device
        )
        create_flashinfer_kv_indices_triton[(batch,)](
            updater.req_to_token,
            req_pool_indices,
            kv_lens,
            kv_indptr,
            prefix_lens - visible,
            kv_indices,
            updater.req_to_token.stride(0),
        )
        wrapper.begin_forward(
            qo_indptr,
            kv_indptr,
            kv_indices,
            updater.kv_last_page_len[:batch],
            updater.num_qo_heads,
            updater.num_kv_heads,
            updater.head_dim,
            1,
            q_data_type=updater.q_data_type,
            kv_data_type=updater.data_type,
            # The plan picks the kernel. One picked with no window ignores the layer's.
            window_left=window_left,
            non_blocking=True,
        )
