"""Build the target's attention backend and CUDA graphs for each tier of the budget schedule."""

from __future__ import annotations

from typing import Any

from .backends import stage_without_graphs
from .runtime import decode_graph_config, spec_config, speculating
from .schedule import Tier, schedule_of
from .tiers import Stage, graph_sizes, largest_batch, overridden


def build_stages(runner: Any) -> None:
    """Fill `runner.ddtree_stages`: one for each tier that the server's batch sizes can reach."""
    replaced = {stage.tier: stage.graph_runner for stage in getattr(runner, "ddtree_stages", ())}
    stages, smallest = [], 1
    for tier in schedule_of(spec_config()).tiers:
        largest = largest_batch(runner, tier)
        if smallest <= largest:
            stages.append(_build_stage(runner, tier, smallest, largest, replaced.get(tier)))
        smallest = largest + 1
    captured = [stage.graph_runner for stage in stages if stage.graph_runner is not None]
    # The drafter's own graphs for appending hidden states follow this list.
    runner.decode_cuda_graph_capture_bs = [bs for graphs in captured for bs in graphs.capture_bs]
    runner.ddtree_stages = stages


def _build_stage(runner: Any, tier: Tier, smallest: int, largest: int, replaced: Any) -> Stage:
    block = spec_config().speculative_dflash_block_size
    # The causal path plans for a whole block, so a chain cut shorter than that goes by a mask.
    causal = tier.chain and tier.width == block
    graphs = decode_graph_config()
    sizes = graph_sizes(graphs.bs or [], smallest, largest)
    with speculating(tier.width, tree=not causal), overridden(graphs, bs=sizes or graphs.bs):
        # Overlap scheduling runs one more step for a request that has just reached the limit.
        stage = stage_without_graphs(runner, tier, causal=causal, overshoot=block)
        with stage.installed(runner):
            if sizes:
                runner.decode_cuda_graph_runner = replaced  # SGLang frees what it finds here.
                runner.init_decode_cuda_graph()
            return stage.with_graphs(runner.decode_cuda_graph_runner)
