"""Draw a token from each row of logits under temperature, top-k, top-p and min-p.

All three limits keep a head of the tokens in order of likelihood. So the kernel draws from every
token; if the draw lies outside the head, it draws again among the likelier ones. That is exact,
and needs no sort and no copy of the logits.
"""

import math

import torch
import triton
import triton.language as tl

from . import tiling
from .keys import FLOAT_MAX, NEGATIVE_INFINITY, comparable, pack, unpack


@triton.jit
def _read(line, token, live, VOCAB: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile of logits, and the keys that rank them."""
    values = comparable(
        tl.load(line + token, mask=live & (token < VOCAB), other=NEGATIVE_INFINITY)
    )
    return values, pack(values, token)


@triton.jit(do_not_specialize=["rows", "width"])
def sample_kernel(  # type: ignore[no-untyped-def]
    logits, temperatures, top_ks, top_ps, min_ps, seed, picks, rows, width, row_stride,
    VOCAB: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < rows
    line = logits + row * row_stride
    lane = tl.arange(0, BLOCK)[None, :]
    temperature = tl.load(temperatures + row // width, mask=live, other=1.0).to(
        tl.float32
    )
    top_k = tl.load(top_ks + row // width, mask=live, other=1)
    top_p = tl.load(top_ps + row // width, mask=live, other=1.0).to(tl.float32)
    min_p = tl.load(min_ps + row // width, mask=live, other=0.0).to(tl.float32)
    temperature = tl.where(top_k > 1, temperature, 1.0)
    limited = tl.where(top_p < 1.0, 0, tl.where(min_p > 0.0, 0, top_k)) < VOCAB

    lowest = pack(tl.full((ROWS, 1), NEGATIVE_INFINITY, tl.float32), row * 0 + VOCAB)
    best = lowest
    peak = tl.full((ROWS, 1), -FLOAT_MAX, tl.float32)
    total = tl.full((ROWS, 1), 0.0, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        values, keys = _read(line, start + lane, live, VOCAB)
        best = tl.maximum(best, tl.max(keys, axis=1)[:, None])
        higher = tl.maximum(peak, unpack(best)[0])
        total *= tl.exp((peak - higher) / temperature)
        total += tl.sum(tl.exp((values - higher) / temperature), axis=1)[:, None]
        peak = higher

    # Draws come from the keys above `floor`, whose weights sum to `mass`.
    floor, mass, chosen = lowest, total, best
    pending = tl.where(total > 0.0, top_k, 0) > 1
    stream = tl.load(seed)
    while tl.max(pending.to(tl.int32)) > 0:
        target = tl.rand(stream, row.to(tl.int32)) * mass
        stream += 1
        drawn = tl.full((ROWS, 1), VOCAB, tl.int32)
        for start in range(0, VOCAB, BLOCK):
            values, keys = _read(line, start + lane, pending, VOCAB)
            weights = tl.where(keys > floor, tl.exp((values - peak) / temperature), 0.0)
            reached = tl.where(tl.cumsum(weights, axis=1) > target, weights, 0.0)
            hit = tl.min(tl.where(reached > 0.0, start + lane, VOCAB), axis=1)[:, None]
            drawn = tl.minimum(drawn, hit)
            target -= tl.sum(weights, axis=1)[:, None]
        # Rounding can leave the target just past the last weight: the best token takes that.
        value, floor = _read(
            line, tl.where(drawn < VOCAB, drawn, unpack(best)[1]), pending, VOCAB
        )
        chosen = tl.where(pending, floor, chosen)

        pending = pending & limited
        ahead = tl.full((ROWS, 1), 0, tl.int32)
        mass = tl.full((ROWS, 1), 0.0, tl.float32)
        if tl.max(pending.to(tl.int32)) > 0:
            for start in range(0, VOCAB, BLOCK):
                values, keys = _read(line, start + lane, pending, VOCAB)
                weights = tl.where(
                    keys > floor, tl.exp((values - peak) / temperature), 0.0
                )
                ahead += tl.sum((keys > floor).to(tl.int32), axis=1)[:, None]
                mass += tl.sum(weights, axis=1)[:, None]
        limit = tl.where(tl.where(top_p < 1.0, mass, 0.0) > top_p * total, 0, top_k)
        limit = tl.where(tl.exp((value - peak) / temperature) < min_p, 0, limit)
        pending = pending & (ahead >= limit) & (ahead > 0)

    tl.store(picks + row, unpack(chosen)[1], mask=live)


def sample(
    logits: torch.Tensor,
    temperatures: torch.Tensor,
    top_ks: torch.Tensor,
    top_ps: torch.Tensor,
    min_ps: torch.Tensor,
) -> torch.Tensor:
    """One token [B * W] for each row of `logits` [B * W, V], under its request's settings [B].

    A top-k of 1 or less is greedy. Ties rank the lower token id first, and NaN counts as -inf.
    The randomness comes from torch's generator for the device.
    """
    rows, vocab = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    picks = logits.new_empty(rows, dtype=torch.int64)
    seed = torch.randint(1 << 62, (1,), device=logits.device)
    block = tiling.columns_per_tile(vocab, 2048)
    step = tiling.rows_per_program(rows, block)
    sample_kernel[(triton.cdiv(rows, step),)](
        logits, *(x.contiguous() for x in (temperatures, top_ks, top_ps, min_ps)), seed, picks,
        rows, rows // max(len(top_ks), 1), logits.stride(0),
        VOCAB=vocab, ROWS=step, BLOCK=block, num_warps=16, **tiling.AMPLE_REGISTERS,
    )  # fmt: skip
    return picks


def sample_probabilities_reference(
    logits: torch.Tensor,
    temperatures: torch.Tensor,
    top_ks: torch.Tensor,
    top_ps: torch.Tensor,
    min_ps: torch.Tensor,
) -> torch.Tensor:
    """The distribution [B * W, V] that `sample` draws from."""
    temperature, top_k, top_p, min_p = (
        x.repeat_interleave(len(logits) // len(x))[:, None]
        for x in (temperatures.flatten(), top_ks, top_ps, min_ps)
    )
    values = logits.double().nan_to_num(nan=-math.inf, neginf=-math.inf)
    ranked, order = (
        (values / temperature).softmax(1).sort(dim=1, descending=True, stable=True)
    )
    kept = torch.arange(logits.shape[1], device=logits.device) < top_k.clamp(min=1)
    kept &= (ranked.cumsum(1) - ranked <= top_p) & (ranked >= ranked[:, :1] * min_p)
    weights = torch.zeros_like(ranked).scatter(1, order, ranked * kept)
    return weights / weights.sum(1, keepdim=True)
