"""What DDTree asks of SGLang's memory pools: by the schedule, not by ceiling times batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .schedule import schedule_of
from .tiers import is_tree_target


def slots_to_reserve(server_args: Any) -> int:
    """KV slots that a request needs for a step. A wider tree runs only if more are free."""
    narrowest = schedule_of(server_args).tiers[-1]
    return max(narrowest.width, server_args.speculative_dflash_block_size)


def sized_by_schedule(runner: Any, hybrid_pool: Callable[..., Any]) -> Callable[..., Any]:
    """The hybrid pool's constructor, with room for the schedule's largest step and no more."""
    if not is_tree_target(runner):
        return hybrid_pool

    def sized(**options: Any) -> Any:
        schedule, requests = schedule_of(runner.server_args), options["mamba_spec_state_size"]
        # The pool has a row for each request and a spare one. Each tier views them in its shape.
        options["speculative_num_draft_tokens"] = schedule.pool_width(requests)
        return hybrid_pool(**options)

    return sized


def extra_node_state_gb(runner: Any) -> float:
    """What the wider tiers need beyond the narrowest width for every request."""
    if not is_tree_target(runner):
        return 0.0
    extra = schedule_of(runner.server_args).extra_nodes(runner.server_args.max_running_requests)
    node_bytes = runner.mambaish_config.mamba2_cache_params.mamba_cache_per_req
    return extra * node_bytes / (1 << 30)
