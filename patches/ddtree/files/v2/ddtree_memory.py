"""What DDTree asks of SGLang's memory pools. Each function leaves other algorithms as they are."""

from __future__ import annotations

from sglang.srt.speculative.ddtree_runtime import schedule_config, spec_config
from sglang.srt.speculative.ddtree_schedule import schedule_of
from sglang.srt.speculative.ddtree_tiers import TREE_TOPK, states_per_row


def is_ddtree() -> bool:
    return bool(spec_config().speculative_algorithm == "DDTREE")


def node_state_shape(requests: int, width: int, topk: int | None) -> tuple[int, int | None]:
    """The width and top-k at which a hybrid model's pool allocates its states for each node.

    For a chain, the pool overlaps the convolution windows of neighbouring nodes.
    """
    return (_states_per_row(requests), TREE_TOPK) if is_ddtree() else (width, topk)


def priced_width(width: int) -> int:
    """The node states for each request that the memory budget must set aside."""
    return _states_per_row(schedule_config().max_running_requests) if is_ddtree() else width


def row_headroom(extra: int) -> int:
    """Columns of the request-to-token table past the context length.

    The scheduler reserves two steps ahead, and stock SGLang leaves room for one.
    """
    if not is_ddtree():
        return extra
    reserve = 2 * spec_config().speculative_num_draft_tokens
    return max(extra, int(reserve + schedule_config().page_size))


def _states_per_row(requests: int) -> int:
    config = spec_config()
    # A warm-up verifies one row at the reserve, which may be wider than any tier.
    warm_up = -(-int(config.speculative_num_draft_tokens) // (requests + 1))
    return max(states_per_row(schedule_of(config), requests), warm_up)
