"""Start the target's model runner with a stage for each tier of the budget schedule.

The runner itself starts as the narrowest tier's chain, and that backend serves prefill.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeAlias, TypeVar

from .memory import spec_args
from .schedule import Tier, schedule_of
from .tiers import (
    Stage,
    graph_sizes,
    is_tree_target,
    largest_batch,
    overridden,
    request_pool,
)

if TYPE_CHECKING:
    from sglang.srt.model_executor.cuda_graph_runner import CudaGraphRunner
    from sglang.srt.model_executor.model_runner import ModelRunner

    from .tier_buffers import TierBuffers

GraphRunner: TypeAlias = "CudaGraphRunner"
P = ParamSpec("P")
T = TypeVar("T")


def at_narrowest_width(
    method: Callable[Concatenate[ModelRunner, P], T],
) -> Callable[Concatenate[ModelRunner, P], T]:
    """Decorates a start-up method of ModelRunner that sizes by batch times width."""

    @functools.wraps(method)
    def wrapper(runner: ModelRunner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not is_tree_target(runner):
            return method(runner, *args, **kwargs)
        # Not at the top: every server imports this module, and this loads kernels.
        from .pools import node_states, using_node_states

        spec, requests = spec_args(runner.server_args), request_pool(runner).size
        width = schedule_of(spec).tiers[-1].width
        states = node_states(runner, spec, requests, width, chain=True)
        with (
            overridden(runner.server_args, speculative_num_draft_tokens=width),
            using_node_states(runner, states),
        ):
            return method(runner, *args, **kwargs)

    return wrapper


def for_each_tier(
    init_device_graphs: Callable[[ModelRunner], None],
) -> Callable[[ModelRunner], None]:
    """Decorates ModelRunner.init_device_graphs, which then fills `ddtree_stages`."""

    @functools.wraps(init_device_graphs)
    def wrapper(runner: ModelRunner) -> None:
        if not is_tree_target(runner):
            init_device_graphs(runner)
            return
        # Not at the top: every server imports this module, and this loads kernels.
        from .backends import prepare_tiers

        runner.graph_runner = None
        args = spec_args(runner.server_args)
        schedule, buffers = schedule_of(args), prepare_tiers(runner, args)
        stages: list[Stage] = []
        graph_memory = 0
        # The largest batches first, so that the other tiers reuse their buffers.
        for tier in reversed(schedule.tiers):
            smallest = schedule.batches_of(tier, request_pool(runner).size).start
            runner.graph_mem_usage = 0
            stage = _build_stage(runner, tier, smallest, buffers, init_device_graphs)
            stages.insert(0, stage)
            graph_memory += runner.graph_mem_usage
        runner.ddtree_stages, runner.graph_mem_usage = tuple(stages), graph_memory

    return wrapper


@contextmanager
def installed(
    stage: Stage, runner: ModelRunner, *, graphs: bool = True
) -> Iterator[None]:
    """Have the model runner verify with this stage."""
    from .pools import using_node_states

    before = runner.attn_backend, runner.graph_runner
    runner.attn_backend = stage.attn_backend
    runner.graph_runner = stage.graph_runner if graphs else None  # type: ignore[assignment]
    try:
        with using_node_states(runner, stage.node_states):
            yield
    finally:
        runner.attn_backend, runner.graph_runner = before


def _build_stage(
    runner: ModelRunner,
    tier: Tier,
    smallest: int,
    buffers: TierBuffers,
    capture: Callable[[ModelRunner], None],
) -> Stage:
    # Not at the top: every server imports this module, and only DDTREE needs kernels.
    from .backends import stage_without_graphs

    args = runner.server_args
    sizes = graph_sizes(args.cuda_graph_bs or [], smallest, largest_batch(runner, tier))
    with overridden(
        args,
        speculative_num_draft_tokens=tier.width,
        cuda_graph_bs=sizes,
    ):
        stage = stage_without_graphs(
            runner, spec_args(args), tier, buffers, tree=not tier.chain
        )
        with installed(stage, runner):
            if sizes:
                capture(runner)
            return stage.with_graphs(runner.graph_runner)
