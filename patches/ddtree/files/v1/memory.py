"""Size SGLang's memory pools by the budget schedule.

Stock sizing would give every request the widest tree, but wide trees run only in small
batches.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from .schedule import schedule_of
from .settings import SpecArgs
from .tiers import is_tree_target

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
    """The width at which a hybrid model's pool holds the schedule's largest step."""
    if not is_tree_target(runner):
        return width
    return schedule_of(spec_args(runner.server_args)).pool_width(requests)


def extra_node_state_gb(runner: ModelRunner) -> float:
    """What the wider tiers need beyond the narrowest width for every request."""
    if not is_tree_target(runner):
        return 0.0
    requests = runner.server_args.max_running_requests
    assert requests is not None
    extra = schedule_of(spec_args(runner.server_args)).extra_nodes(requests)
    node_bytes: int = runner.mambaish_config.mamba2_cache_params.mamba_cache_per_req
    return extra * node_bytes / (1 << 30)
