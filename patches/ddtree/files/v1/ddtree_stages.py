"""Start the target's model runner with a stage for each tier of the budget schedule.

The runner itself starts as the narrowest tier's chain, and that backend serves prefill.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.speculative.ddtree_layout import TreeLayout, leaf_backends
from sglang.srt.speculative.ddtree_schedule import Tier, schedule_of
from sglang.srt.speculative.ddtree_state import node_state_view
from sglang.srt.speculative.ddtree_tiers import (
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
        smallest_batch, graph_memory = 1, 0.0
        for tier in schedule_of(runner.server_args).tiers:
            runner.graph_mem_usage = 0.0
            stage = _build_stage(runner, tier, smallest_batch, init_device_graphs)
            runner.ddtree_stages.append(stage)
            graph_memory += runner.graph_mem_usage
            smallest_batch = largest_batch(runner, tier) + 1
        runner.graph_mem_usage = graph_memory

    return wrapper


def _build_stage(runner: Any, tier: Tier, smallest: int, capture: Callable[[Any], None]) -> Stage:
    largest = largest_batch(runner, tier)
    sizes = graph_sizes(runner.server_args.cuda_graph_bs or [], smallest, largest)
    mamba_pool = getattr(runner.req_to_token_pool, "mamba_pool", None)
    states = mamba_pool and node_state_view(mamba_pool.mamba_cache, largest, tier.width)
    with overridden(
        runner.server_args,
        speculative_num_draft_tokens=tier.width,
        speculative_eagle_topk=1 if tier.chain else TREE_TOPK,
        cuda_graph_bs=sizes,
    ):
        backend = runner._get_attention_backend()
        backend.ddtree_needs_mask = not tier.chain
        for leaf in leaf_backends(backend):
            _fit_to_tier(leaf, tier)
        layout = None if tier.chain else TreeLayout(backend, tier.width, largest, runner.device)
        with Stage(tier, backend, None, layout, states).installed(runner):
            if sizes:
                capture(runner)
            return Stage(tier, backend, runner.graph_runner, layout, states)


def _fit_to_tier(backend: Any, tier: Tier) -> None:
    # Graph buffers are sized by this, and a step at the context limit reaches past it.
    if hasattr(backend, "max_context_len"):
        backend.max_context_len += tier.width
    # Choosing FlashInfer's recurrent kernel for prefill chooses it here too, and it has no tree.
    kernels = getattr(backend, "kernel_dispatcher", None)
    if type(kernels).__name__ == "GDNKernelDispatcher" and not tier.chain:
        from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel

        backend.kernel_dispatcher.verify_kernel = TritonGDNKernel()
