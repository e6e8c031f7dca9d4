"""Build the target's attention backend for one tier of the budget schedule."""

from __future__ import annotations

from typing import Any

from .layout import TreeLayout, leaf_backends
from .schedule import Tier
from .state import node_state_view
from .tiers import Stage, largest_batch


def stage_without_graphs(runner: Any, tier: Tier, *, causal: bool, overshoot: int = 0) -> Stage:
    """Call it while SGLang's arguments hold the tier's width and top-k.

    A `causal` stage has no mask. `overshoot` is how far past the context limit a prefix can end.
    """
    backend = runner._get_attention_backend()
    backend.ddtree_needs_mask = not causal
    for leaf in leaf_backends(backend):
        leaf.ddtree_needs_mask = not causal
        # Graph buffers are sized by this, and a step at the context limit reaches past it.
        if hasattr(leaf, "max_context_len"):
            leaf.max_context_len += tier.width + overshoot
        if not causal:
            _verify_with_triton(getattr(leaf, "kernel_dispatcher", None))
    largest = largest_batch(runner, tier)
    pool = getattr(runner.req_to_token_pool, "mamba_pool", None)
    return Stage(
        tier=tier,
        attn_backend=backend,
        graph_runner=None,
        layout=None if causal else TreeLayout(backend, tier.width, largest, runner.device),
        mamba_cache=pool and node_state_view(pool.mamba_cache, largest, tier.width),
    )


def _verify_with_triton(kernels: Any) -> None:
    """FlashInfer's recurrent kernel, once chosen for prefill, also verifies, and it has no tree."""
    if type(kernels).__name__ == "GDNKernelDispatcher":
        from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel

        kernels.verify_kernel = TritonGDNKernel()
