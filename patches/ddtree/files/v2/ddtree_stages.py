"""Build the target's attention backend and CUDA graphs for each tier of the budget schedule."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sglang.srt.speculative.ddtree_layout import TreeLayout, leaf_backends
from sglang.srt.speculative.ddtree_runtime import decode_graph_config, spec_config, speculating
from sglang.srt.speculative.ddtree_schedule import Tier, schedule_of
from sglang.srt.speculative.ddtree_state import node_state_view
from sglang.srt.speculative.ddtree_tiers import Stage, graph_sizes, largest_batch, overridden


def build_stages(runner: Any) -> list[Stage]:
    """A stage for each tier that the server's batch sizes can reach."""
    stages, smallest = [], 1
    for tier in schedule_of(spec_config()).tiers:
        largest = largest_batch(runner, tier)
        if smallest <= largest:
            stages.append(_build_stage(runner, tier, smallest, largest))
        smallest = largest + 1
    captured = [stage.graph_runner for stage in stages if stage.graph_runner is not None]
    # The drafter's own graphs for appending hidden states follow this list.
    runner.decode_cuda_graph_capture_bs = [bs for graphs in captured for bs in graphs.capture_bs]
    return stages


def confine_warm_up(runner: Any) -> None:
    """Point the model runner's own backend at a single row of node states.

    Its only verify steps are warm-ups, at the widest tree and the largest batch together, which
    the schedule leaves no room for. Their results are thrown away.
    """
    for backend in leaf_backends(runner.attn_backend):
        if hasattr(backend, "verify_intermediate_state_indices"):
            backend.verify_intermediate_state_indices.zero_()
            pool = runner.req_to_token_pool.mamba_pool
            width = spec_config().speculative_num_draft_tokens
            runner.ddtree_node_states = pool.mamba_cache
            pool.mamba_cache = node_state_view(pool.mamba_cache, 1, width)


def _build_stage(runner: Any, tier: Tier, smallest: int, largest: int) -> Stage:
    # The causal path plans for a whole block, so a chain cut shorter than that goes by a mask.
    causal = tier.chain and tier.width == spec_config().speculative_dflash_block_size
    states = getattr(runner, "ddtree_node_states", None)
    graphs = decode_graph_config()
    sizes = graph_sizes(graphs.bs or [], smallest, largest)
    with speculating(tier.width, tree=not causal), overridden(graphs, bs=sizes or graphs.bs):
        backend = runner._get_attention_backend()
        backend.ddtree_needs_mask = not causal
        stage = Stage(
            tier=tier,
            attn_backend=backend,
            graph_runner=None,
            layout=None if causal else TreeLayout(backend, tier.width, largest, runner.device),
            mamba_cache=states and node_state_view(states, largest, tier.width),
        )
        with stage.installed(runner):
            if sizes:
                runner.init_decode_cuda_graph()
            return replace(stage, graph_runner=runner.decode_cuda_graph_runner)
