"""The gated delta rule at every node of a tree, from the state before the step.

For one head, let A be the ancestor mask with its diagonal, c = A g the summed log decays,
R[i, j] = exp(c_i - c_j) where A holds, and S the state. With * elementwise:

    (I + beta * (R - I) * K K^T) U = beta * (V - exp(c) * K S)
    output = exp(c) * Q S + (R * Q K^T) U

A row of R, and of the inverse of the matrix on the left, is zero but for the node's own path. So
the kernel holds them as [node, steps above the node], finds the inverse by substitution along
each path in plain float32, and spreads them to [node, node] only for the two products.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .. import tiling
from ..keys import split_finite
from .factors import Factors

_EPSILON = tl.constexpr(1e-6)  # SGLang's, under the root of a key's or query's norm.


class Gates(NamedTuple):
    """A layer's gate inputs, under SGLang's names."""

    a: torch.Tensor  # [B * W, HV] log decay = -exp(A_log) * softplus(a + dt_bias)
    b: torch.Tensor  # [B * W, HV] beta = sigmoid(b)
    A_log: torch.Tensor  # [HV]
    dt_bias: torch.Tensor  # [HV]
    round_beta: bool = (
        False  # Some models were trained with beta rounded to the dtype of b.
    )


@triton.jit
def _read(start, row, is_row, column, size):  # type: ignore[no-untyped-def]
    inside = is_row[:, None] & (column[None, :] < size)
    return tl.load(start + (row[:, None] + column[None, :]), mask=inside, other=0.0).to(
        tl.float32
    )


@triton.jit
def _log_decay(a, inside, log_rate, dt_bias):  # type: ignore[no-untyped-def]
    x = tl.load(a, mask=inside, other=0.0).to(tl.float32) + dt_bias
    softplus = tl.where(x <= 20.0, tl.log(1.0 + tl.exp(tl.minimum(x, 20.0))), x)
    return tl.where(inside, -tl.exp(log_rate) * softplus, 0.0)


@triton.jit
def _spread(by_step, factor, above, depth, NODES: tl.constexpr):  # type: ignore[no-untyped-def]
    """From [node, steps above it] to [node, other node], times `factor`. 0 off the path."""
    apart = tl.maximum(depth[:, None] - depth[None, :], 0)
    on_path = tl.gather(above, apart, axis=1) == tl.arange(0, NODES)[None, :]
    return tl.where(on_path, tl.gather(by_step, apart, axis=1) * factor, 0.0)


@triton.jit(
    do_not_specialize=["width"],
    do_not_specialize_on_alignment=["a", "b", "slots", "log_decays"],
)
def verify_kernel(  # type: ignore[no-untyped-def]
    qkv, a, b, A_log, dt_bias, states, slots, ancestors, outputs, keys, updates, log_decays,
    width, a_stride, b_stride, slot_stride,
    H: tl.constexpr, K: tl.constexpr, HV: tl.constexpr, DV: tl.constexpr,
    ROUND_BETA: tl.constexpr, INPUT_PRECISION: tl.constexpr, STATE_PRECISION: tl.constexpr,
    NODES: tl.constexpr, STEPS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    request, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key_head = head // (HV // H)
    node = tl.arange(0, NODES)
    is_node = node < width
    first = request * width
    row = node * (2 * H * K + HV * DV)
    qkv += first * (2 * H * K + HV * DV)
    q_start, k_start = qkv + key_head * K, qkv + (H + key_head) * K
    v_start = qkv + 2 * H * K + head * DV
    lane = tl.arange(0, BLOCK_K)
    column = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)

    step = tl.arange(0, STEPS)[None, :]
    line = ancestors + first * STEPS + node[:, None] * STEPS
    above = tl.load(line + step, mask=is_node[:, None], other=-1)
    depth = tl.maximum(tl.sum((above >= 0).to(tl.int32), axis=1) - 1, 0)

    # R sums only the log decays between two nodes. A difference of c would lose the digits of a
    # weak decay that follows a strong one.
    log_rate, bias = (
        tl.load(A_log + head).to(tl.float32),
        tl.load(dt_bias + head).to(tl.float32),
    )
    tree_a = a + first * a_stride + head
    below = tl.load(line + step - 1, mask=(above >= 0) & (step > 0), other=-1)
    g_below = _log_decay(tree_a + below * a_stride, below >= 0, log_rate, bias)
    since = tl.where(above >= 0, tl.exp(tl.cumsum(g_below, axis=1)), 0.0)
    g_above = _log_decay(tree_a + above * a_stride, above >= 0, log_rate, bias)
    decay = tl.exp(tl.sum(g_above, axis=1))
    # Of the programs that compute the same decays or keys, the first stores them.
    keeps_decay = node < tl.where(tl.program_id(2) == 0, width, 0)
    keeps_key = node < tl.where(tl.program_id(2) + head % (HV // H) == 0, width, 0)
    g = tl.sum(tl.where(step == 0, g_above, 0.0), axis=1)
    tl.store(log_decays + (first + node) * HV + head, g, mask=keeps_decay)
    beta = tl.load(b + (first + node) * b_stride + head, mask=is_node, other=0.0).to(
        tl.float32
    )
    beta = 1.0 / (1.0 + tl.exp(-beta))
    if ROUND_BETA:
        beta = beta.to(b.dtype.element_ty).to(tl.float32)

    # Products take keys and queries as they are stored, and their norms scale the results.
    kk = tl.full((NODES, NODES), 0.0, tl.float32)
    k_square = tl.full((NODES,), _EPSILON, tl.float32)
    for start in range(0, K, BLOCK_K):
        k = _read(k_start, row, is_node, start + lane, K)
        kk = tl.dot(k, tl.trans(k), kk, input_precision=INPUT_PRECISION)
        k_square += tl.sum(k * k, axis=1)
    k_scale = 1.0 / tl.sqrt(k_square)
    lower = tl.gather(kk * k_scale[None, :], tl.maximum(above, 0), axis=1)
    lower = tl.reshape(lower * since * (beta * k_scale)[:, None], (NODES * STEPS,))

    inverse = tl.where(step == 0, 1.0, tl.full((NODES, STEPS), 0.0, tl.float32))
    climbed, deepest = 0, tl.max(depth)
    while climbed < deepest:
        weight = tl.sum(tl.where(step == climbed, inverse, 0.0), axis=1)[:, None]
        ancestor = tl.load(line + climbed, mask=is_node[:, None], other=-1)
        higher = (step > climbed) & (ancestor >= 0)
        entry = tl.reshape(
            tl.where(higher, ancestor * STEPS + step - climbed, 0), (NODES * STEPS,)
        )
        theirs = tl.reshape(tl.gather(lower, entry, axis=0), (NODES, STEPS))
        inverse -= tl.where(higher, weight * theirs, 0.0)
        climbed += 1

    slot = tl.load(slots + request).to(tl.int64)
    state = states + slot * slot_stride + head * DV * K
    has_state = column < tl.where(slot >= 0, DV, 0)
    recalled = tl.full((NODES, BLOCK_V), 0.0, tl.float32)
    for start in range(0, K, BLOCK_K):
        k = _read(k_start, row, is_node, start + lane, K)
        s = tl.trans(_read(state, column * K, has_state, start + lane, K))
        recalled = tl.dot(k, s, recalled, input_precision=STATE_PRECISION)
        kept = keys + (first * H + key_head) * K + start
        kept += node[:, None] * H * K + lane[None, :]
        inside = keeps_key[:, None] & (start + lane[None, :] < K)
        tl.store(kept, k * k_scale[:, None], mask=inside)
    surprise = (
        _read(v_start, row, is_node, column, DV) - (decay * k_scale)[:, None] * recalled
    )
    surprise, taint = split_finite(beta[:, None] * surprise)
    inverse = _spread(inverse, 1.0 + taint[None, :], above, depth, NODES)
    update = tl.dot(inverse, surprise, input_precision="tf32x3")
    corner = (first * HV + head) * DV
    cell = node[:, None] * HV * DV + column[None, :]
    is_cell = is_node[:, None] & (column[None, :] < DV)
    tl.store(updates + corner + cell, update, mask=is_cell)

    qk = tl.full((NODES, NODES), 0.0, tl.float32)
    output = tl.full((NODES, BLOCK_V), 0.0, tl.float32)
    q_square = tl.full((NODES,), _EPSILON, tl.float32)
    for start in range(0, K, BLOCK_K):
        q = _read(q_start, row, is_node, start + lane, K)
        k = _read(k_start, row, is_node, start + lane, K)
        s = tl.trans(_read(state, column * K, has_state, start + lane, K))
        qk = tl.dot(q, tl.trans(k), qk, input_precision=INPUT_PRECISION)
        output = tl.dot(q, s, output, input_precision=STATE_PRECISION)
        q_square += tl.sum(q * q, axis=1)
    update, taint = split_finite(update)
    qk = _spread(since, qk * (k_scale + taint)[None, :], above, depth, NODES)
    output = tl.dot(qk, update, output * decay[:, None], input_precision="tf32x3")
    tl.store(
        outputs + corner + cell, output / tl.sqrt(q_square * K)[:, None], mask=is_cell
    )


def _precision(*operands: torch.Tensor) -> str:
    """TF32 holds any 16-bit float exactly. A float32 needs three TF32 products."""
    return "tf32" if all(x.element_size() == 2 for x in operands) else "tf32x3"


def _value_columns(nodes: int) -> int:
    """Each program repeats the work on keys, so it takes as many columns as its card allows."""
    return 128 if nodes == 64 and tiling.architecture() // 10 in (8, 12) else 64


def verify(
    qkv: torch.Tensor,
    gates: Gates,
    states: torch.Tensor,
    slots: torch.Tensor,
    ancestors: torch.Tensor,
    factors: Factors,
) -> torch.Tensor:
    """The layer's output [B * W, HV, DV] in one launch, which fills `factors`. No state changes.

    Args:
        qkv: [B * W, C] from `convolve`: queries, keys and values, not yet normalized.
        states: [slots, HV, DV, K], with contiguous slots.
        slots: [B] or longer; -1 for a request that only pads a CUDA graph.
        factors: this layer's.
    """
    _, width, steps = ancestors.shape
    _, heads, value_size, key_size = states.shape
    a, b = (x if x.stride(1) == 1 else x.contiguous() for x in (gates.a, gates.b))
    outputs = qkv.new_empty((len(qkv), heads, value_size))
    nodes = max(16, triton.next_power_of_2(width))
    block_k = max(16, tiling.columns_per_tile(key_size, 16 if nodes == 64 else 32))
    block_v = max(16, tiling.columns_per_tile(value_size, _value_columns(nodes)))
    verify_kernel[len(qkv) // width, heads, triton.cdiv(value_size, block_v)](
        qkv.contiguous(), a, b, gates.A_log, gates.dt_bias, states, slots, ancestors, outputs,
        factors.keys, factors.updates, factors.log_decays,
        width, a.stride(0), b.stride(0), states.stride(0),
        H=factors.keys.shape[1], K=key_size, HV=heads, DV=value_size, ROUND_BETA=gates.round_beta,
        INPUT_PRECISION=_precision(qkv), STATE_PRECISION=_precision(qkv, states),
        NODES=nodes, STEPS=steps, BLOCK_K=block_k, BLOCK_V=block_v,
        num_warps=8 if nodes == 64 else 4, num_stages=1, **tiling.ALL_REGISTERS,
    )  # fmt: skip
    return outputs


def verify_reference(
    qkv: torch.Tensor, gates: Gates, states: torch.Tensor, parents: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Outputs [B * W, HV, DV] and every node's state [B * W, HV, DV, K], in float64.

    `states` is [B, HV, DV, K]. Each node takes one step of the recurrence from its parent's state.
    """
    width = parents.shape[1]
    _, heads, value_size, key_size = states.shape
    qk, v = qkv.double().tensor_split([-heads * value_size], dim=1)
    qk = qk.view(len(qkv), 2, -1, key_size)
    qk = qk / (qk.square().sum(3, keepdim=True) + _EPSILON.value).sqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    v = v.view(len(qkv), heads, value_size)
    decay = (
        -gates.A_log.double().exp() * F.softplus(gates.a.double() + gates.dt_bias)
    ).exp()
    beta = (
        gates.b.double()
        .sigmoid()
        .to(gates.b.dtype if gates.round_beta else torch.float64)
    )

    after: list[torch.Tensor] = []
    for row, parent in enumerate(parents.flatten().tolist()):
        state = (
            states[row // width] if parent < 0 else after[row - row % width + parent]
        )
        state = state.double() * decay[row, :, None, None]
        update = beta[row, :, None] * (v[row] - (state * k[row, :, None]).sum(2))
        after.append(state + update[:, :, None] * k[row, :, None])
    node_states = torch.stack(after)
    return (node_states * q[:, :, None]).sum(3) / key_size**0.5, node_states
