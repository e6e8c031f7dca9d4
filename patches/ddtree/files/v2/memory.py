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
from .tiers import TREE_TOPK, is_tree_target, request_pool

if TYPE_CHECKING:
    from sglang.srt.configs.mamba_utils import BaseLinearStateParams
    from sglang.srt.model_executor.model_runner import ModelRunner

P = ParamSpec("P")
T = TypeVar("T")


class HybridConfig(Protocol):
    @property
    def mamba2_cache_params(self) -> BaseLinearStateParams: ...


def at_mean_width(
    method: Callable[Concatenate[ModelRunner, P], T],
) -> Callable[Concatenate[ModelRunner, P], T]:
    """Decorates a start-up method of ModelRunner that sizes by batch times width."""

    @functools.wraps(method)
    def wrapper(runner: ModelRunner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not is_tree_target(runner):
            return method(runner, *args, **kwargs)
        # Not at the top: every server imports this module, and these load kernels.
        from .pools import node_states, using_node_states
        from .state import node_state_view

        requests = request_pool(runner).size
        width = _mean_width(requests)
        if (states := node_states(runner)) is not None:
            states = node_state_view(states, requests, width)
        with speculating(width), using_node_states(runner, states):
            return method(runner, *args, **kwargs)

    return wrapper


def logits_rows(runner: ModelRunner) -> int:
    """The rows of the logits buffer that all tiers' graphs and the drafter's share."""
    requests: int = request_pool(runner).size
    requests = min(requests, max(decode_graph_config().bs or [1]))
    block_size = spec_args().speculative_dflash_block_size
    return requests * max(_mean_width(requests), block_size)


def node_state_shape(
    requests: int, width: int, topk: int | None
) -> tuple[int, int | None]:
    """The width and top-k at which a hybrid model's pool allocates its node states.

    With a top-k of 1, the pool would overlap neighboring nodes' convolution windows.
    """
    if not _is_ddtree():
        return width, topk
    # A warm-up fills a row for each request at the mean width.
    warm_up = -(-requests * _mean_width(requests) // (requests + 1))
    return max(schedule_of(spec_args()).pool_width(requests), warm_up), TREE_TOPK


def priced_width(width: int) -> int:
    """The node states that the memory budget must set aside for every request."""
    return schedule_of(spec_args()).tiers[-1].width if _is_ddtree() else width


def extra_state_gb(config: HybridConfig) -> float:
    """What the wider tiers need on top of that, however few requests fit."""
    if not _is_ddtree():
        return 0.0
    nodes = schedule_of(spec_args()).extra_nodes(scheduler_args().max_running_requests)
    return nodes * config.mamba2_cache_params.mamba_cache_per_req / (1 << 30)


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
    """The width at which `requests` rows hold the schedule's largest step."""
    return -(-schedule_of(spec_args()).max_nodes(requests) // requests)
