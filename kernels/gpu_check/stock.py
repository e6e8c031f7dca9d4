"""SGLang's own gated-delta-net kernels, as DFLASH verifies a chain with them."""

import importlib
from types import ModuleType

import torch

from .recurrent import Layers
from .replay import Step

_RECURRENCE = (
    "sglang.srt.layers.attention.fla.fused_sigmoid_gating_recurrent",
    "sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent",
)
_CONVOLUTION = (
    "sglang.srt.layers.attention.mamba.causal_conv1d_triton",
    "sglang.kernels.ops.mamba.causal_conv1d_triton",
)


def _first_of(names: tuple[str, ...]) -> ModuleType | None:
    """The module under the name that this release has for it. None without SGLang."""
    for name in names:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    return None


def convolution(layers: Layers) -> Step | None:
    """All layers' convolutions, which keep a window for each token."""
    if (module := _first_of(_CONVOLUTION)) is None:
        return None
    batch, width = layers.trees.parents.shape
    inputs = layers.inputs.contiguous().view(batch, width, -1).transpose(1, 2)
    count, _, *window = layers.conv_states.shape
    windows = layers.conv_states.new_zeros((count, batch, width, *window))
    rows = torch.arange(batch, dtype=torch.int32, device=inputs.device)

    def step() -> None:
        for states, kept in zip(layers.conv_states, windows, strict=True):
            module.causal_conv1d_update(
                inputs, states, layers.weights, None, "silu", conv_state_indices=layers.slots,
                intermediate_conv_window=kept, intermediate_state_indices=rows,
            )  # fmt: skip

    return step


def recurrence(layers: Layers) -> Step | None:
    """All layers' recurrences, which keep a state for each token."""
    if (module := _first_of(_RECURRENCE)) is None:
        return None
    batch, width = layers.trees.parents.shape
    count, _, heads, value_size, key_size = layers.states.shape
    qk, v = layers.convolve(0).tensor_split([-heads * value_size], dim=1)
    q, k = (x.reshape(1, len(v), -1, key_size).contiguous() for x in qk.chunk(2, dim=1))
    v = v.reshape(1, len(v), heads, value_size).contiguous()
    a, b = layers.gates.a.contiguous(), layers.gates.b.contiguous()
    snapshots = layers.states.new_zeros(
        (count, batch, width, heads, value_size, key_size)
    )
    rows = torch.arange(batch + 1, dtype=torch.int32, device=v.device)
    starts = rows * width

    def step() -> None:
        for states, kept in zip(layers.states, snapshots, strict=True):
            module.fused_sigmoid_gating_delta_rule_update(
                A_log=layers.gates.A_log, dt_bias=layers.gates.dt_bias, a=a, b=b, q=q, k=k, v=v,
                softplus_beta=1.0, softplus_threshold=20.0, use_qk_l2norm_in_kernel=True,
                initial_state_source=states, initial_state_indices=layers.slots, cu_seqlens=starts,
                disable_state_update=True, intermediate_states_buffer=kept,
                intermediate_state_indices=rows, cache_steps=width,
            )  # fmt: skip

    return step
