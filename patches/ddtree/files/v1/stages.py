"""Start the target's model runner with a stage for each tier of the budget schedule.

The runner itself starts as the narrowest tier's chain, and that backend serves prefill.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .backends import stage_without_graphs
from .schedule import Tier, schedule_of
from .tiers import (
    TREE_TOPK,
    Stage,
    graph_sizes,
    is_tree_target,
    largest_batch,
    overridden,
)


def at_narrowest_width(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a step of ModelRunner's start-up that sizes something as batch times width."""

    @functools.wraps(method)
    def wrapper(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_tree_target(runner):
            return method(runner, *args, **kwargs)
        width = schedule_of(runner.server_args).tiers[-1].width
        with overridden(runner.server_args, speculative_num_draft_tokens=width):
            return method(runner, *args, **kwargs)

    return wrapper


def for_each_tier(init_device_graphs: Callable[[Any], None]) -> Callable[[Any], None]:
    """Decorates ModelRunner.init_device_graphs, which then fills `runner.ddtree_stages`."""

    @functools.wraps(init_device_graphs)
    def wrapper(runner: Any) -> None:
        if not is_tree_target(runner):
            init_device_graphs(runner)
            return
        runner.graph_runner, runner.ddtree_stages = None, []
        tiers, graph_memory = schedule_of(runner.server_args).tiers, 0.0
        smallest_batches = [1, *(tier.max_batch + 1 for tier in tiers[:-1])]
        # The largest batches first, so that the other tiers reuse their buffers.
        for tier, smallest in reversed(list(zip(tiers, smallest_batches, strict=True))):
            runner.graph_mem_usage = 0.0
            runner.ddtree_stages.insert(0, _build_stage(runner, tier, smallest, init_device_graphs))
            graph_memory += runner.graph_mem_usage
        runner.graph_mem_usage = graph_memory

    return wrapper


def _build_stage(runner: Any, tier: Tier, smallest: int, capture: Callable[[Any], None]) -> Stage:
    largest = largest_batch(runner, tier)
    sizes = graph_sizes(runner.server_args.cuda_graph_bs or [], smallest, largest)
    with overridden(
        runner.server_args,
        speculative_num_draft_tokens=tier.width,
        speculative_eagle_topk=1 if tier.chain else TREE_TOPK,
        cuda_graph_bs=sizes,
    ):
        stage = stage_without_graphs(runner, tier, causal=tier.chain)
        with stage.installed(runner):
            if sizes:
                capture(runner)
            return stage.with_graphs(runner.graph_runner)
