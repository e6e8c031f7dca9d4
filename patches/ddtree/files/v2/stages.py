"""Build the target's attention backend and CUDA graphs for each tier."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from .backends import stage_without_graphs
from .compat.runtime import decode_graph_config, spec_args, speculating
from .pools import using_node_states
from .schedule import Tier, schedule_of
from .tiers import Stage, graph_sizes, largest_batch, overridden

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import (
        DecodeCudaGraphRunner,
    )

GraphRunner: TypeAlias = "DecodeCudaGraphRunner"


def build_stages(runner: ModelRunner) -> None:
    """Fill `runner.ddtree_stages` with each tier that a batch can reach."""
    old_graphs = {stage.tier: stage.graph_runner for stage in runner.ddtree_stages}
    runner.ddtree_stages = ()
    stages, smallest = [], 1
    for tier in schedule_of(spec_args()).tiers:
        largest = largest_batch(runner, tier)
        if smallest <= largest:
            old = old_graphs.get(tier)
            stages.append(_build_stage(runner, tier, smallest, largest, old))
        smallest = largest + 1
    # The drafter's graphs for appending hidden states are captured at these sizes.
    runner.decode_cuda_graph_capture_bs = [
        batch_size
        for stage in stages
        if stage.graph_runner is not None
        for batch_size in stage.graph_runner.capture_bs
    ]
    runner.ddtree_stages = tuple(stages)


@contextmanager
def installed(stage: Stage, runner: ModelRunner) -> Iterator[None]:
    """Have the model runner verify with this stage."""
    before = runner.attn_backend, runner.decode_cuda_graph_runner
    runner.attn_backend = stage.attn_backend
    runner.decode_cuda_graph_runner = stage.graph_runner
    try:
        with using_node_states(runner, stage.mamba_cache):
            yield
    finally:
        runner.attn_backend, runner.decode_cuda_graph_runner = before


def _build_stage(
    runner: ModelRunner,
    tier: Tier,
    smallest: int,
    largest: int,
    old_graphs: GraphRunner | None,
) -> Stage:
    args, graphs = spec_args(), decode_graph_config()
    block = args.speculative_dflash_block_size
    # Causal attention is planned for a whole block, so a shorter chain needs a mask.
    causal = tier.chain and tier.width == block
    backend = None if causal else args.speculative_ddtree_attention_backend
    sizes = graph_sizes(graphs.bs or [], smallest, largest)
    with (
        speculating(tier.width, tree=not causal),
        overridden(graphs, bs=sizes or graphs.bs),
    ):
        # Overlap scheduling runs one more step for a request at the context limit.
        stage = stage_without_graphs(
            runner, tier, tree_backend=backend, overshoot=block
        )
        with installed(stage, runner):
            if sizes:
                runner.decode_cuda_graph_runner = old_graphs  # For SGLang to free.
                runner.init_decode_cuda_graph()
            return stage.with_graphs(runner.decode_cuda_graph_runner)
