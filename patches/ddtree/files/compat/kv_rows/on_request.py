"""A request's row of KV slots."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache

    from .names import Req


def row_lengths(req: Req) -> tuple[int, int]:
    """The slots that are committed, and those that it holds; 0 once released."""
    if req.req_pool_idx is None:
        return 0, 0
    return req.kv_committed_len, req.kv_allocated_len


def free_row_from(start: int, req: Req, cache: BasePrefixCache) -> None:
    """`start` is a multiple of the page size."""
    row = cache.req_to_token_pool.req_to_token[req.req_pool_idx]
    cache.token_to_kv_pool_allocator.free(row[start : req.kv_allocated_len])
    req.kv_allocated_len = start
