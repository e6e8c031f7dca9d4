"""RMS norms. Each is one kernel launch, like the operator it replaces, so step times stay true."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _norm(  # type: ignore[no-untyped-def]
    x,
    residual,
    weight,
    out,
    x_stride,
    residual_stride,
    out_stride,
    eps,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
):
    """x, residual, out: [rows, SIZE]; weight: [SIZE]. With ADD, residual becomes x + residual."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < SIZE
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if ADD:
        carried = residual + row * residual_stride + columns
        values += tl.load(carried, inside, 0.0).to(tl.float32)
        tl.store(carried, values, inside)
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32) + WEIGHT_OFFSET
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(out + row * out_stride + columns, values * scale, inside)


def _launch(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: int) -> Tensor:
    out = x.new_empty(x.shape) if residual is None else x
    size = x.shape[-1]
    rows = [each.view(-1, size) for each in (x, x if residual is None else residual, out)]
    if any(each.stride(1) != 1 for each in rows):
        raise ValueError("the last dimension of a norm's input must be contiguous")
    block = triton.next_power_of_2(size)
    _norm[(len(rows[0]),)](
        *rows[:2],
        weight,
        rows[2],
        *(each.stride(0) for each in rows),
        eps,
        SIZE=size,
        BLOCK=block,
        ADD=residual is not None,
        WEIGHT_OFFSET=offset,
        num_warps=min(max(block // 256, 1), 16),
    )
    return out


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return _launch(x, None, weight, eps, 0)


def gemma_rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return _launch(x, None, weight, eps, 1)


def fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    _launch(x, residual, weight, eps, 0)


def gemma_fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    _launch(x, residual, weight, eps, 1)
