"""Frequency, presence and repetition penalties and a minimum length, along each node's path."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from . import tiling
from .keys import NEGATIVE_INFINITY
from .tree import Tree
from .walk import Accepted


class Penalties(NamedTuple):
    """Tables with an entry for each penalized request. Its history stops before the root."""

    entries: torch.Tensor  # [B] each request's entry, or -1
    counts: torch.Tensor  # [E, V] int32: how often each token was output
    stops: torch.Tensor  # [E, V] uint8: the tokens that would end the request
    missing: torch.Tensor  # [E] int32: the minimum length less the history's
    weights: torch.Tensor  # [E, 3] float32: frequency, presence, repetition


@triton.jit(
    do_not_specialize=["rows", "width"], do_not_specialize_on_alignment=["entries"]
)
def penalize_kernel(  # type: ignore[no-untyped-def]
    logits, token_ids, parents, entries, counts, stops, missing, weights,
    rows, width, row_stride, vocab,
    LONGEST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    entry = tl.load(entries + row // width, mask=row < rows, other=-1).to(tl.int64)
    if tl.max(entry) < 0:
        return
    penalized = entry >= 0
    inside = penalized & (token < vocab)
    count = tl.load(counts + entry * vocab + token, mask=inside, other=0)
    short_by = tl.load(missing + entry, mask=penalized, other=0)

    first = row - row % width
    node = tl.where(penalized, row % width, -1)
    for _ in range(LONGEST):
        on_path = node >= 0
        carried = tl.load(token_ids + first + node, mask=on_path, other=-1).to(tl.int32)
        count += (token == carried).to(tl.int32)
        short_by -= on_path.to(tl.int32)
        node = tl.load(parents + first + node, mask=on_path, other=-1)

    frequency = tl.load(weights + 3 * entry, mask=penalized, other=0.0)
    presence = tl.load(weights + 3 * entry + 1, mask=penalized, other=0.0)
    repetition = tl.load(weights + 3 * entry + 2, mask=penalized, other=1.0)
    banned = tl.load(
        stops + entry * vocab + token, mask=inside & (short_by > 0), other=0
    )
    cell = logits + row * row_stride + token
    values = tl.load(cell, mask=inside, other=0.0).to(tl.float32)
    lowered = values - (frequency * count.to(tl.float32) + presence)
    scaled = tl.where(lowered < 0.0, lowered * repetition, lowered / repetition)
    values = tl.where(
        banned != 0, NEGATIVE_INFINITY, tl.where(count > 0, scaled, values)
    )
    tl.store(cell, values, mask=inside)


@triton.jit(
    do_not_specialize=["batch", "columns"], do_not_specialize_on_alignment=["entries"]
)
def record_path_kernel(  # type: ignore[no-untyped-def]
    inputs, lengths, entries, counts, missing, batch, columns, vocab,
    LONGEST: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    entry = tl.load(entries + request, mask=request < batch, other=-1).to(tl.int64)
    length = tl.load(lengths + request, mask=entry >= 0, other=0)
    lane = tl.arange(0, LANES)[None, :]
    token = tl.load(inputs + request * columns + lane, mask=lane < length, other=-1)
    # A token's first occurrence adds all of them, so no two lanes write one cell.
    repeats = tl.full((ROWS, LANES), 0, tl.int32)
    leads = (token >= 0) & (token < vocab)
    for place in range(LONGEST):
        other = tl.load(
            inputs + request * columns + place, mask=length > place, other=-2
        )
        repeats += (token == other).to(tl.int32)
        leads = leads & ((token != other) | (lane <= place))
    cell = counts + entry * vocab + token
    count = tl.load(cell, mask=leads, other=0)
    short_by = tl.load(missing + entry, mask=entry >= 0, other=0)
    tl.debug_barrier()
    tl.store(cell, count + repeats, mask=leads)
    tl.store(missing + entry, short_by - length, mask=entry >= 0)


def penalize(logits: torch.Tensor, tree: Tree, penalties: Penalties) -> None:
    """Edit `logits` [B * W, V] in place, as if each node's path had been output. One launch.

    The order is SGLang's: subtract, then scale.
    """
    rows, vocab = logits.shape
    if vocab != penalties.counts.shape[1] or logits.stride(1) != 1:
        raise ValueError(
            f"penalties need contiguous rows of {penalties.counts.shape[1]} logits, "
            f"got shape {list(logits.shape)} with strides {list(logits.stride())}"
        )
    block = tiling.columns_per_tile(vocab, 2048)
    step = tiling.rows_per_program(rows, block)
    penalize_kernel[triton.cdiv(rows, step), triton.cdiv(vocab, block)](
        logits, tree.token_ids, tree.parents, *penalties, rows, tree.width, logits.stride(0), vocab,
        LONGEST=tree.max_depth + 1, ROWS=step, BLOCK=block, num_warps=8, **tiling.AMPLE_REGISTERS,
    )  # fmt: skip


def record_path(tree: Tree, accepted: Accepted, penalties: Penalties) -> None:
    """Add the accepted nodes' tokens to the histories; the bonus is the next root. One launch."""
    lanes = triton.next_power_of_2(tree.max_depth + 1)
    step = tiling.rows_per_program(tree.batch, lanes)
    record_path_kernel[(triton.cdiv(tree.batch, step),)](
        accepted.inputs, accepted.lengths, penalties.entries, penalties.counts, penalties.missing,
        tree.batch, accepted.inputs.shape[1], penalties.counts.shape[1],
        LONGEST=tree.max_depth + 1, ROWS=step, LANES=lanes, num_warps=1,
    )  # fmt: skip


def penalize_reference(logits: torch.Tensor, tree: Tree, penalties: Penalties) -> None:
    for request, entry in enumerate(penalties.entries.tolist()):
        if entry < 0:
            continue
        frequency, presence, repetition = penalties.weights[entry]
        histories = {-1: penalties.counts[entry]}
        for node, parent in enumerate(tree.parents[request].tolist()):
            counts = histories[node] = histories[parent].clone()
            counts[tree.token_ids[request, node]] += 1
            row = logits[request * tree.width + node]
            row -= frequency * counts + presence * (counts > 0)
            scale = torch.where(counts > 0, repetition, 1.0)
            row.copy_(torch.where(row < 0, row * scale, row / scale))
            if tree.depths[request, node] + 1 < penalties.missing[entry]:
                row.masked_fill_(penalties.stops[entry].bool(), -math.inf)


def record_path_reference(accepted: Accepted, penalties: Penalties) -> None:
    for request, entry in enumerate(penalties.entries.tolist()):
        if entry >= 0:
            tokens = accepted.inputs[request, : accepted.lengths[request]]
            penalties.counts[entry] += tokens.bincount(
                minlength=penalties.counts.shape[1]
            )
            penalties.missing[entry] -= len(tokens)
