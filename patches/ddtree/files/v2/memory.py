"""What DDTree asks of SGLang's memory: by the schedule, not by ceiling times batch.

Each function leaves other algorithms as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from .runtime import (
    decode_graph_config,
    schedule_config,
    spec_config,
    speculating,
)
from .schedule import schedule_of
from .tiers import TREE_TOPK, is_tree_target, overridden


def at_mean_width(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a step of ModelRunner's start-up that sizes or warms up batch times width."""

    @functools.wraps(method)
    def start_up(runner: Any, *args: Any, **kwargs: Any) -> Any:
        with _at_mean_width(runner) if is_tree_target(runner) else nullcontext():
            return method(runner, *args, **kwargs)

    return start_up


def logits_rows(runner: Any) -> int:
    """The rows of the logits buffer that the graphs of every tier and of the drafter share."""
    requests = min(runner.req_to_token_pool.size, max(decode_graph_config().bs or [1]))
    return int(requests * max(_mean_width(requests), spec_config().speculative_dflash_block_size))


def node_state_shape(requests: int, width: int, topk: int | None) -> tuple[int, int | None]:
    """The width and top-k at which a hybrid model's pool allocates its states for each node.

    For a chain, the pool would overlap the convolution windows of neighbouring nodes.
    """
    if not _is_ddtree():
        return width, topk
    # A warm-up fills a row for each request at the mean width.
    warm_up = -(-requests * _mean_width(requests) // (requests + 1))
    return max(schedule_of(spec_config()).pool_width(requests), warm_up), TREE_TOPK


def priced_width(width: int) -> int:
    """The node states that the memory budget must set aside for every request."""
    return int(schedule_of(spec_config()).tiers[-1].width) if _is_ddtree() else width


def extra_state_gb(model_config: Any) -> float:
    """What the wider tiers need on top of that, however few requests memory admits."""
    if not _is_ddtree():
        return 0.0
    nodes = schedule_of(spec_config()).extra_nodes(schedule_config().max_running_requests)
    return float(nodes * model_config.mamba2_cache_params.mamba_cache_per_req / (1 << 30))


def row_headroom(extra: int) -> int:
    """Columns of the request-to-token table past the context length.

    The scheduler reserves two steps ahead, and stock SGLang leaves room for one.
    """
    if not _is_ddtree():
        return extra
    reserve = 2 * spec_config().speculative_num_draft_tokens
    return max(extra, int(reserve + schedule_config().page_size))


@contextmanager
def _at_mean_width(runner: Any) -> Iterator[None]:
    requests = runner.req_to_token_pool.size
    with ExitStack() as stack:
        width = _mean_width(requests)
        stack.enter_context(speculating(width))
        if pool := getattr(runner.req_to_token_pool, "mamba_pool", None):
            # Not at the top: a server without DDTree imports this module, and needs no kernel.
            from .state import node_state_view

            states = node_state_view(pool.mamba_cache, requests, width)
            stack.enter_context(overridden(pool, mamba_cache=states))
        yield


def _is_ddtree() -> bool:
    return bool(spec_config().speculative_algorithm == "DDTREE")


def _mean_width(requests: int) -> int:
    """The width at which `requests` rows hold the schedule's largest step."""
    return int(-(-schedule_of(spec_config()).max_nodes(requests) // requests))
