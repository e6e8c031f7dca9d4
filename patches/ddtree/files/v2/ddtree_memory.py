"""What DDTree asks of SGLang's memory: by the schedule, not by ceiling times batch.

Each function leaves other algorithms as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.speculative.ddtree_runtime import (
    decode_graph_config,
    schedule_config,
    spec_config,
    speculating,
)
from sglang.srt.speculative.ddtree_schedule import schedule_of
from sglang.srt.speculative.ddtree_tiers import TREE_TOPK, is_tree_target


def at_mean_width(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a step of ModelRunner's start-up that sizes or warms up batch times width."""

    @functools.wraps(method)
    def start_up(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tree_target(runner):
            with speculating(_mean_width(runner.req_to_token_pool.size)):
                return method(runner, *args, **kwargs)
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
    return (_mean_width(requests), TREE_TOPK) if _is_ddtree() else (width, topk)


def priced_width(width: int) -> int:
    """The node states for each request that the memory budget must set aside."""
    return _mean_width(schedule_config().max_running_requests) if _is_ddtree() else width


def row_headroom(extra: int) -> int:
    """Columns of the request-to-token table past the context length.

    The scheduler reserves two steps ahead, and stock SGLang leaves room for one.
    """
    if not _is_ddtree():
        return extra
    reserve = 2 * spec_config().speculative_num_draft_tokens
    return max(extra, int(reserve + schedule_config().page_size))


def _is_ddtree() -> bool:
    return bool(spec_config().speculative_algorithm == "DDTREE")


def _mean_width(requests: int) -> int:
    """The width at which `requests` rows hold the schedule's largest step."""
    return int(-(-schedule_of(spec_config()).max_nodes(requests) // requests))
