"""What DDTree asks of SGLang's memory pools: by the schedule, not by ceiling times batch."""

from __future__ import annotations

from typing import Any

from sglang.srt.speculative.ddtree_schedule import schedule_of
from sglang.srt.speculative.ddtree_tiers import is_tree_target, states_per_row


def slots_to_reserve(server_args: Any) -> int:
    """KV slots that a request needs for a step. A wider tree runs only if more are free."""
    narrowest = schedule_of(server_args).tiers[-1]
    return max(narrowest.width, server_args.speculative_dflash_block_size)


def node_states_per_row(runner: Any, requests: int, stock: int | None) -> int | None:
    """The width of the hybrid pool's per-node states, where `stock` is that without DDTree."""
    if not is_tree_target(runner):
        return stock
    return states_per_row(schedule_of(runner.server_args), requests)


def extra_node_state_gb(runner: Any) -> float:
    """What the wider tiers need beyond the narrowest width for every request."""
    if not is_tree_target(runner):
        return 0.0
    *wider, narrowest = schedule_of(runner.server_args).tiers
    requests = runner.server_args.max_running_requests
    extras = [min(tier.max_batch, requests) * (tier.width - narrowest.width) for tier in wider]
    node_bytes = runner.mambaish_config.mamba2_cache_params.mamba_cache_per_req
    return max(extras, default=0) * node_bytes / (1 << 30)
