"""Size SGLang's memory pools by the budget schedule.

Stock sizing would give every request the widest tree, but wide trees run only in small
batches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from .schedule import schedule_of
from .settings import SchedulerArgs, SpecArgs
from .state_budget import StateBudget
from .tiers import is_tree_target, overridden

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs


def spec_args(server_args: ServerArgs) -> SpecArgs:
    """The speculative arguments, which are all set once a server runs."""
    return cast(SpecArgs, server_args)


def slots_to_reserve(server_args: ServerArgs) -> int:
    """KV slots that a request needs for a step. A wider tree runs if more are free."""
    args = spec_args(server_args)
    return max(schedule_of(args).tiers[-1].width, args.speculative_dflash_block_size)


def node_state_width(
    runner: ModelRunner, requests: int, width: int | None
) -> int | None:
    """The width at which a hybrid model's pool allocates a state for each node."""
    if not is_tree_target(runner):
        return width
    args = spec_args(runner.server_args)
    if not args.speculative_ddtree_state_per_node:
        return 0
    return schedule_of(args).pool_width(requests)


def size_state_pool(runner: ModelRunner, free_gib: float) -> float:
    """Size a hybrid model's pool, and return the GiB that are left for the KV cache."""
    size_pool: Callable[[float], float] = runner.handle_max_mamba_cache
    if not is_tree_target(runner):
        return size_pool(free_gib)
    args = runner.server_args
    budget = StateBudget(spec_args(args))

    def at_pool_width(gib: float) -> float:
        with overridden(args, speculative_num_draft_tokens=budget.pool_width):
            return size_pool(gib)

    return budget.divide(
        free_gib,
        at_pool_width,
        runner.mambaish_config.mamba2_cache_params,
        lambda: cast(SchedulerArgs, args),
        runner._calculate_mamba_ratio(),
    )
