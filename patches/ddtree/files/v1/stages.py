"""Start the target's model runner with a stage for each tier of the budget schedule.

The runner itself starts as the narrowest tier's chain, and that backend serves prefill.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from .backends import prepare_tiers, stage_without_graphs
from .memory import spec_args
from .pools import node_states, using_node_states
from .schedule import Tier, schedule_of, staged_tiers
from .tiers import Stage, graph_sizes, overridden, request_pool

if TYPE_CHECKING:
    from sglang.srt.model_executor.cuda_graph_runner import CudaGraphRunner
    from sglang.srt.model_executor.model_runner import ModelRunner

    from .tier_buffers import TierBuffers

GraphRunner: TypeAlias = "CudaGraphRunner"


@contextmanager
def at_narrowest_width(runner: ModelRunner) -> Iterator[None]:
    """For a start-up method of ModelRunner that sizes by batch times width."""
    spec, requests = spec_args(runner.server_args), request_pool(runner).size
    width = schedule_of(spec).tiers[-1].width
    states = node_states(runner, spec, requests, width, chain=True)
    with (
        overridden(runner, called_by_ddtree=True),
        overridden(runner.server_args, speculative_num_draft_tokens=width),
        using_node_states(runner, states),
    ):
        yield


def build_stages(runner: ModelRunner) -> None:
    """Fill `runner.ddtree_stages`, in place of ModelRunner.init_device_graphs."""
    runner.graph_runner = None  # type: ignore[assignment]
    args, requests = spec_args(runner.server_args), request_pool(runner).size
    one_width = runner.server_args.enable_deterministic_inference
    buffers = prepare_tiers(runner, args)
    stages: list[Stage] = []
    graph_memory = 0
    # The largest batches first, so that the other tiers reuse their buffers.
    for tier, batches in reversed(staged_tiers(args, requests, one_width=one_width)):
        runner.graph_mem_usage = 0
        stages.insert(0, _build_stage(runner, tier, batches, buffers))
        graph_memory += runner.graph_mem_usage
    runner.ddtree_stages, runner.graph_mem_usage = tuple(stages), graph_memory


@contextmanager
def installed(
    stage: Stage, runner: ModelRunner, *, graphs: bool = True
) -> Iterator[None]:
    """Have the model runner verify with this stage."""
    before = runner.attn_backend, runner.graph_runner
    runner.attn_backend = stage.attn_backend
    runner.graph_runner = stage.graph_runner if graphs else None  # type: ignore[assignment]
    try:
        with using_node_states(runner, stage.node_states):
            yield
    finally:
        runner.attn_backend, runner.graph_runner = before


def _build_stage(
    runner: ModelRunner, tier: Tier, batches: range, buffers: TierBuffers
) -> Stage:
    args = runner.server_args
    sizes = graph_sizes(args.cuda_graph_bs or [], batches[0], batches[-1])
    with (
        overridden(runner, called_by_ddtree=True),
        overridden(args, speculative_num_draft_tokens=tier.width, cuda_graph_bs=sizes),
    ):
        stage = stage_without_graphs(
            runner, spec_args(args), tier, buffers, tree=not tier.chain
        )
        with installed(stage, runner):
            if sizes:
                runner.init_device_graphs()
            return stage.with_graphs(runner.graph_runner)
