"""Stands in for FlashAttention 3, so that SGLang's `fa3` backend runs, in CUDA graphs too.

It shows whether the backend gets its page tables, lengths and merge right. It is slow, and is
never timed.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from absent_packages import absent
from torch import Tensor

flash_attn_varlen_func = absent(__name__, "flash_attn_varlen_func")  # For images and MLA.
# SGLang passes these by position.
_ARGUMENTS = (
    *("q", "k_cache", "v_cache", "k", "v", "qv", "rotary_cos", "rotary_sin", "cache_seqlens"),
    *("cache_batch_idx", "cache_leftpad", "page_table", "cu_seqlens_q", "cu_seqlens_k_new"),
    *("max_seqlen_q", "rotary_seqlens", "q_descale", "k_descale", "v_descale", "softmax_scale"),
    *("causal", "window_size", "attention_chunk", "softcap", "rotary_interleaved"),
    *("scheduler_metadata", "num_splits", "pack_gqa", "sm_margin", "return_softmax_lse", "sinks"),
)
# Options that change the result, which the kit's models leave unset.
_NOT_COMPUTED = ("k", "v", "qv", "sinks", "softcap", "q_descale", "k_descale", "v_descale")


@triton.jit(do_not_specialize=["left", "right", "rows"])
def _attend(  # type: ignore[no-untyped-def]
    q, keys, values, pages, lengths, starts, out, log_masses, scale, left, right, rows, page_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """One query and one head. A request's last query is level with its last key."""
    request, head = tl.program_id(0), tl.program_id(2)
    row, end = tl.load(starts + request) + tl.program_id(1), tl.load(starts + request + 1)
    if row >= end:
        return
    length = tl.load(lengths + request)
    level = length - (end - row)
    done = tl.where(left < 0, 0, tl.maximum(level - left, 0))
    stop = tl.where(right < 0, length, tl.minimum(level + right + 1, length))
    lane = tl.arange(0, SIZE)
    cells = (row.to(tl.int64) * HEADS + head) * SIZE + lane
    query = tl.load(q + cells).to(tl.float32) * scale
    peak, mass, total = tl.full((1,), -1e30, tl.float32), tl.zeros((1,), tl.float32), query * 0
    while done < stop:
        key = done + tl.arange(0, 32)
        page = tl.load(pages + request * page_stride + key // PAGE, key < stop, 0).to(tl.int64)
        line = (page * PAGE + key % PAGE) * KV_HEADS + head // (HEADS // KV_HEADS)
        tile, inside = line[:, None] * SIZE + lane[None, :], (key < stop)[:, None]
        scores = tl.sum(tl.load(keys + tile, inside, 0.0).to(tl.float32) * query[None, :], 1)
        scores = tl.where(key < stop, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores))
        weights, kept = tl.exp(scores - higher), tl.exp(peak - higher)
        read = tl.load(values + tile, inside, 0.0).to(tl.float32)
        total = total * kept + tl.sum(weights[:, None] * read, 0)
        peak, mass = higher, mass * kept + tl.sum(weights)
        done += 32
    mass = tl.maximum(mass, 1.0)  # It is less only where there was no key.
    tl.store(out + cells, total / mass)
    tl.store(log_masses + head * rows + row + tl.arange(0, 1), peak + tl.log(mass))


def flash_attn_with_kvcache(*arguments: Any, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
    return _paged_attention(**dict(zip(_ARGUMENTS, arguments, strict=False)), **options)


def _paged_attention(
    q: Tensor,  # [queries, heads, size]
    k_cache: Tensor,  # [pages, page size, KV heads, size]
    v_cache: Tensor,
    *,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    softmax_scale: float,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    **options: object,
) -> Tensor | tuple[Tensor, Tensor]:
    if given := [name for name in _NOT_COMPUTED if options.get(name) not in (None, 0.0)]:
        raise NotImplementedError(f"the GPU kit's stand-in does not take {given}")
    requests, tables = len(cu_seqlens_q) - 1, (page_table, cache_seqlens, cu_seqlens_q)
    if len(page_table) != requests or len(cache_seqlens) != requests:
        raise ValueError(f"tables of {[len(each) for each in tables]} rows do not go together")
    if any(each.dtype != torch.int32 or each.stride(-1) != 1 for each in tables):
        raise ValueError("the page table and the lengths must be int32, with contiguous rows")
    if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
        raise NotImplementedError("the GPU kit's stand-in takes only a contiguous cache")
    rows, heads, size = q.shape
    result, log_masses = q.new_zeros(q.shape), q.new_zeros((heads, rows), dtype=torch.float32)
    _attend[requests, max_seqlen_q, heads](
        q.contiguous(), k_cache, v_cache, *tables, result, log_masses, softmax_scale,
        window_size[0], 0 if causal else window_size[1], rows, page_table.stride(0),
        HEADS=heads, KV_HEADS=k_cache.shape[2], SIZE=size, PAGE=k_cache.shape[1],
    )  # fmt: skip
    result = result if out is None else out.copy_(result)
    return (result, log_masses) if return_softmax_lse else result


def get_scheduler_metadata(**_options: object) -> None:
    """SGLang goes on without any."""


def merge_state_v2(a: Tensor, log_a: Tensor, b: Tensor, log_b: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys, from each set's output and log mass [queries, heads]."""
    share = (log_a - log_b).sigmoid()[..., None]
    return (a * share + b * (1 - share)).to(a.dtype), torch.logaddexp(log_a, log_b)
