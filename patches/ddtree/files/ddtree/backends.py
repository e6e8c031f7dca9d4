"""Build the target's attention backend for one tier of the budget schedule."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Protocol, cast, runtime_checkable

from sglang.srt.layers.attention.attention_registry import (
    ATTENTION_BACKENDS,
    attn_backend_wrapper,
)
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool

from .compat.graph_mask import graph_mask
from .compat.host_plan import host_plan
from .compat.names import ForwardMode
from .flashinfer import ReplayPlanner
from .layout import TreeLayout
from .pools import node_states
from .recurrent import TreeRecurrence
from .tiers import Stage, largest_batch, request_pool
from .window import DepthWindow

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.layers.attention.flashinfer_backend import FlashInferAttnBackend
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
    from sglang.srt.model_executor.model_runner import ModelRunner

    from .schedule import Tier
    from .settings import SpecArgs


@runtime_checkable
class _SizedByContext(Protocol):
    """Most attention backends are, but the base class does not promise it."""

    max_context_len: int


def stage_without_graphs(
    runner: ModelRunner,
    args: SpecArgs,
    tier: Tier,
    *,
    tree_backend: str | None,
    overshoot: int = 0,
) -> Stage:
    """Call this while SGLang's arguments hold the tier's width and top-k.

    Args:
        tree_backend: the name of the backend that takes the tree's mask. None builds
            the server's own backend, for a chain, which needs no mask.
        overshoot: how far past the context limit a prefix can end.
    """
    max_batch = largest_batch(runner, tier)
    layout = None
    if tree_backend is None:
        backend = runner._get_attention_backend()
        if isinstance(_verifier(runner, backend), TorchNativeAttnBackend):
            # It cannot verify even a chain.
            for_trees = _named(args.speculative_ddtree_attention_backend, runner)
            backend = attn_backend_wrapper(runner, for_trees)
    else:
        full_attention = _named(tree_backend, runner)
        layout = _layout_for(
            full_attention, tree_backend, tier.width, max_batch, runner
        )
        backend = attn_backend_wrapper(runner, full_attention)
    # Graph buffers are sized by this, and a step at the context limit reaches past it.
    if isinstance(verifier := _verifier(runner, backend), _SizedByContext):
        verifier.max_context_len += tier.width + overshoot
    backend.needs_tree_mask = verifier.needs_tree_mask = layout is not None

    states = node_states(runner, args, max_batch, tier.width, chain=layout is None)
    if layout is not None and isinstance(states, TreeRecurrence):
        layout.recurrence = states
    return Stage(tier, backend, None, layout, states)


def _named(name: str, runner: ModelRunner) -> AttentionBackend:
    runner.init_new_workspace = False
    return ATTENTION_BACKENDS[name](runner)


def _verifier(runner: ModelRunner, backend: AttentionBackend) -> AttentionBackend:
    """The full-attention backend that runs a verify step, inside any wrappers."""
    # The imports are not at the top, because they load kernels that few servers need.
    if runner.prefill_attention_backend_str != runner.decode_attention_backend_str:
        from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend

        if isinstance(backend, HybridAttnBackend):
            return _verifier(runner, backend._select_backend(ForwardMode.TARGET_VERIFY))
    if isinstance(runner.req_to_token_pool, HybridReqToTokenPool):
        from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
            HybridLinearAttnBackend,
        )

        if isinstance(backend, HybridLinearAttnBackend):
            return _verifier(runner, backend.full_attn_backend)
    return backend


def _layout_for(
    backend: AttentionBackend,
    name: str,
    width: int,
    max_batch: int,
    runner: ModelRunner,
) -> TreeLayout:
    """Set the backend's hooks for trees. FlashAttention needs none."""
    device = str(runner.device)
    layout = TreeLayout(width, device)
    if name == "triton":
        triton = cast("TritonAttnBackend", backend)
        layout.graph_mask = partial(graph_mask, triton)
        if (size := triton.sliding_window_size or 0) > 0:
            layout.window = DepthWindow(size, width, max_batch, device)
            triton.tree_window = layout.window
    elif name == "flashinfer":
        flashinfer = cast("FlashInferAttnBackend", backend)
        if ReplayPlanner.serves(flashinfer):
            padding = flashinfer.get_cuda_graph_seq_len_fill_value()
            table = request_pool(runner).req_to_token
            layout.planner = ReplayPlanner(width, padding, host_plan(), table)
            flashinfer.tree_planner = layout.planner
    return layout
