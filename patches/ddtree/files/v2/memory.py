"""Size SGLang's buffers and memory pools by the budget schedule.

Stock sizing would give every request the widest tree, but wide trees run only in small
batches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from .compat.runtime import decode_graph_config, scheduler_args, spec_args, speculating
from .schedule import commit_width, rows_per_request, schedule_of
from .state_budget import StateBudget
from .step_memory import less_buffers, running_requests
from .tiers import request_pool

if TYPE_CHECKING:
    from sglang.srt.configs.mamba_utils import Mamba2CacheParams
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs

# SGLang's pool lays out a convolution window for each node only for a top-k above 1.
_TREE_TOPK = 2


class HybridConfig(Protocol):
    @property
    def mamba2_cache_params(self) -> Mamba2CacheParams: ...


def logits_rows(runner: ModelRunner) -> int:
    """The rows of the logits buffer that all tiers' graphs and the drafter's share."""
    requests: int = request_pool(runner).size
    requests = min(requests, max(decode_graph_config().bs or [1]))
    return requests * rows_per_request(spec_args(), requests)


def gathered_rows(rows: int) -> int:
    """The most rows of logits that ranks gather in a decode step."""
    if not _is_ddtree():
        return rows
    requests = scheduler_args().max_running_requests
    return requests * rows_per_request(spec_args(), requests)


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
        return budget.pool_width, 1 if compact_chain else _TREE_TOPK
    # A warm-up fills a row for each request at the mean width.
    schedule = schedule_of(spec_args())
    warm_up = -(-requests * schedule.mean_width(requests) // (requests + 1))
    return max(schedule.pool_width(requests), warm_up), _TREE_TOPK


def can_use_compact_chain() -> bool:
    """Whether some tier can run on the tuples that SGLang keeps for DFlash's chain."""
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
    budget, params = StateBudget(spec_args(), compact_chain), config.mamba2_cache_params

    def at_pool_width(gib: float) -> float:
        with speculating(budget.pool_width):
            return size_pool(gib)

    return budget.divide(
        free_gib, at_pool_width, params, scheduler_args, slots_per_request
    )


def less_tree_buffers(
    free_gib: float, server_args: ServerArgs, slots_per_request: int | None
) -> float:
    """The GiB that are left for the KV cache. A hybrid's state pool is sized by now."""
    graphs = decode_graph_config()
    batches = [] if graphs.backend == "disabled" else graphs.bs or []
    requests = running_requests(scheduler_args(), slots_per_request)
    return less_buffers(free_gib, server_args, requests, batches, keeps_logits=True)


def row_headroom() -> int:
    """Columns of the request-to-token table past the context length, with any loan."""
    lag = commit_width(spec_args())
    widest = max(lag, spec_args().speculative_num_draft_tokens)
    return lag + widest + scheduler_args().page_size


def _is_ddtree() -> bool:
    return spec_args().speculative_algorithm == "DDTREE"
