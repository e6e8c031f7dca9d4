"""Size SGLang's buffers and memory pools by the budget schedule.

Stock sizing would give every request the widest tree, but wide trees run only in small
batches. Each function here leaves other algorithms as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

from .compat.runtime import decode_graph_config, scheduler_args, spec_args, speculating
from .schedule import schedule_of
from .state_budget import StateBudget
from .tiers import TREE_TOPK, is_tree_target, request_pool

if TYPE_CHECKING:
    from sglang.srt.configs.mamba_utils import Mamba2CacheParams
    from sglang.srt.model_executor.model_runner import ModelRunner

P = ParamSpec("P")
T = TypeVar("T")


class HybridConfig(Protocol):
    @property
    def mamba2_cache_params(self) -> Mamba2CacheParams: ...


def at_mean_width(
    method: Callable[Concatenate[ModelRunner, P], T],
) -> Callable[Concatenate[ModelRunner, P], T]:
    """Decorates a start-up method of ModelRunner that sizes by batch times width."""

    @functools.wraps(method)
    def wrapper(runner: ModelRunner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not is_tree_target(runner):
            return method(runner, *args, **kwargs)
        # Not at the top: every server imports this module, and this loads kernels.
        from .pools import node_states, using_node_states

        requests = request_pool(runner).size
        width = _mean_width(requests)
        states = node_states(runner, spec_args(), requests, width, chain=True)
        with speculating(width), using_node_states(runner, states):
            return method(runner, *args, **kwargs)

    return wrapper


def logits_rows(runner: ModelRunner) -> int:
    """The rows of the logits buffer that all tiers' graphs and the drafter's share."""
    requests: int = request_pool(runner).size
    requests = min(requests, max(decode_graph_config().bs or [1]))
    block_size = spec_args().speculative_dflash_block_size
    return requests * max(_mean_width(requests), block_size)


def gathered_rows(rows: int) -> int:
    """The most rows of logits that ranks gather in a decode step."""
    if not _is_ddtree():
        return rows
    requests = scheduler_args().max_running_requests
    block_size = spec_args().speculative_dflash_block_size
    return requests * max(_mean_width(requests), block_size)


def node_state_shape(
    requests: int, width: int, topk: int | None, compact_chain: bool = False
) -> tuple[int, int | None]:
    """The width and top-k at which a hybrid model's pool allocates its scratch.

    With a top-k of 1, the pool would overlap neighboring nodes' convolution windows.
    """
    if not _is_ddtree():
        return width, topk
    if not spec_args().speculative_ddtree_state_per_node:
        budget = StateBudget(spec_args(), compact_chain)
        return budget.pool_width, 1 if compact_chain else TREE_TOPK
    # A warm-up fills a row for each request at the mean width.
    warm_up = -(-requests * _mean_width(requests) // (requests + 1))
    return max(schedule_of(spec_args()).pool_width(requests), warm_up), TREE_TOPK


def can_use_compact_chain() -> bool:
    """Whether some tier can run on the tuples that SGLang keeps for DFlash's chain."""
    if not _is_ddtree():
        return True
    args = spec_args()
    last = schedule_of(args).tiers[-1]
    whole_block = last.chain and last.width == args.speculative_dflash_block_size
    return whole_block and not args.speculative_ddtree_state_per_node


def size_state_pool(
    size_pool: Callable[[float], float],
    free_gib: float,
    config: HybridConfig,
    slots_per_request: int,
    compact_chain: bool = False,
) -> float:
    """Run SGLang's `size_pool`, and return the GiB that are left for the KV cache."""
    if not _is_ddtree():
        return size_pool(free_gib)
    budget, params = StateBudget(spec_args(), compact_chain), config.mamba2_cache_params

    def at_pool_width(gib: float) -> float:
        with speculating(budget.pool_width, tree=not compact_chain):
            return size_pool(gib)

    return budget.divide(
        free_gib, at_pool_width, params, scheduler_args, slots_per_request
    )


def row_headroom(extra: int) -> int:
    """Columns of the request-to-token table past the context length.

    The scheduler reserves two steps ahead, and stock SGLang leaves room for one.
    """
    if not _is_ddtree():
        return extra
    reserve = 2 * spec_args().speculative_num_draft_tokens
    return max(extra, reserve + scheduler_args().page_size)


def _is_ddtree() -> bool:
    return spec_args().speculative_algorithm == "DDTREE"


def _mean_width(requests: int) -> int:
    return schedule_of(spec_args()).mean_width(requests)
