"""Find the target's KV buffers and recurrent states in SGLang's memory pools."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.memory_pool import (
    HybridLinearKVPool,
    HybridReqToTokenPool,
    KVCache,
    MambaPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from .state import PathMover, kv_buffers

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


def path_mover(pool: KVCache) -> PathMover:
    if isinstance(pool, SWAKVPool):
        return PathMover(
            kv_buffers(pool.full_kv_pool),
            kv_buffers(pool.swa_kv_pool),
            pool.translate_loc_from_full_to_swa,
        )
    if isinstance(pool, HybridLinearKVPool):
        return PathMover(kv_buffers(pool.full_kv_pool))
    return PathMover(kv_buffers(pool))


def node_states(runner: ModelRunner) -> MambaPool.SpeculativeState | None:
    """A hybrid model's recurrent states, with those of each node. None if dense."""
    if not isinstance(pool := runner.req_to_token_pool, HybridReqToTokenPool):
        return None
    states = pool.mamba_pool.mamba_cache
    assert isinstance(states, MambaPool.SpeculativeState)
    return states


@contextmanager
def using_node_states(
    runner: ModelRunner, states: MambaPool.SpeculativeState | None
) -> Iterator[None]:
    """Have the recurrent layers use this view of their pool."""
    if states is None:
        yield
        return
    assert isinstance(runner.req_to_token_pool, HybridReqToTokenPool)
    pool = runner.req_to_token_pool.mamba_pool
    before, pool.mamba_cache = pool.mamba_cache, states
    try:
        yield
    finally:
        pool.mamba_cache = before
