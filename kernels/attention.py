"""Attention for a tree's nodes, with a long prefix split across many programs.

Every node sees the whole prefix, so only the tree's own keys need the mask. One launch attends to
each part of the prefix, and to the tree with the first part; a second merges the parts. Query
heads that share a KV head are rows of one tile, so they share its reads of the prefix.

Shapes add HQ query heads and HK KV heads of size E.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from . import tiling
from .keys import FLOAT_MAX, NEGATIVE_INFINITY, split_finite
from .shapes import AttentionTile, attention_tile

# A split costs a write and a read of its partial output, which fewer keys would not repay.
_FEWEST_KEYS = tl.constexpr(512)
_MOST_SPLITS = 32
_PROGRAMS = 384  # Enough to fill any current GPU twice.


class Prefix(NamedTuple):
    """The committed tokens' keys and values, as SGLang's Triton backend finds them."""

    keys: torch.Tensor  # [slots, HK, E]
    values: torch.Tensor  # [slots, HK, E]
    starts: torch.Tensor  # [B + 1] where each request's part of `slots` starts
    slots: torch.Tensor
    key_scale: float = 1.0  # Of a quantized cache.
    value_scale: float = 1.0


@triton.jit
def _splits_used(length, splits):  # type: ignore[no-untyped-def]
    return tl.maximum(tl.minimum(length // _FEWEST_KEYS, splits), 1)


@triton.jit
def _read(lines, is_line, lane, E: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.load(lines + lane, mask=is_line[:, None] & (lane < E), other=0.0)


@triton.jit
def _add_keys(scores, values, peak, mass, total):  # type: ignore[no-untyped-def]
    """One step of the online softmax."""
    higher = tl.maximum(peak, tl.max(scores, axis=1))
    weights, kept = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    # Products of 16-bit operands are exact. For float32, "ieee" rules out TF32.
    weighted = weights.to(values.dtype)
    total = tl.dot(weighted, values, total * kept[:, None], input_precision="ieee")
    return higher, mass * kept + tl.sum(weights, axis=1), total


@triton.jit(
    do_not_specialize=["width", "splits", "tiles"],
    do_not_specialize_on_alignment=["starts", "slots", "mask", "mask_starts"],
)
def attend_kernel(  # type: ignore[no-untyped-def]
    q, k, v, key_cache, value_cache, starts, slots, mask, mask_starts, partials, log_masses,
    width, splits, tiles, scale, key_scale, value_scale, q_stride, key_stride, value_stride,
    HQ: tl.constexpr, HK: tl.constexpr, E: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, LANES: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    request = (tl.program_id(0) // tiles).to(tl.int64)
    kv_head, split = tl.program_id(1) % HK, tl.program_id(2)
    # A wide head's outputs do not fit in registers, so programs share them out.
    output = tl.program_id(1) // HK * VALUES + tl.arange(0, VALUES)[None, :]
    start = tl.load(starts + request)
    length = (tl.load(starts + request + 1) - start).to(tl.int32)
    used = _splits_used(length, splits)
    if split >= used:
        return
    row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    node, head = row // (HQ // HK), kv_head * (HQ // HK) + row % (HQ // HK)
    lane, key = tl.arange(0, LANES)[None, :], tl.arange(0, KEYS)
    first = request * width
    queries = q + first * q_stride + ((node * q_stride + head * E)[:, None] + lane)
    query = tl.load(queries, mask=(node[:, None] < width) & (lane < E), other=0.0)

    peak = tl.full((ROWS,), -FLOAT_MAX, tl.float32)
    mass = tl.full((ROWS,), 0.0, tl.float32)
    total = tl.full((ROWS, VALUES), 0.0, tl.float32)
    share = tl.cdiv(tl.cdiv(length, used), KEYS) * KEYS
    end = tl.minimum(length, (split + 1) * share)
    done = split * share
    while done < end:
        is_key = done + key < end
        slot = tl.load(slots + start + done + key, mask=is_key, other=0).to(tl.int64)[
            :, None
        ]
        keys = _read(key_cache + kv_head * E + slot * key_stride, is_key, lane, E)
        values = _read(
            value_cache + kv_head * E + slot * value_stride, is_key, output, E
        )
        scores = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee")
        scores = tl.where(
            is_key[None, :], scores * (scale * key_scale), NEGATIVE_INFINITY
        )
        peak, mass, total = _add_keys(scores, values.to(query.dtype), peak, mass, total)
        done += KEYS
    total *= value_scale

    if split == 0:
        lines = mask + tl.load(mask_starts + request) + length
        line = node[:, None] * (length + width)
        corner, seen_nodes = (first * HK + kv_head) * E, 0
        while seen_nodes < width:
            other = seen_nodes + key
            seen_nodes += KEYS
            cells = other[:, None] * (HK * E)
            own_keys = _read(k + corner + cells, other < width, lane, E)
            own_values = _read(v + corner + cells, other < width, output, E)
            is_pair = (node[:, None] < width) & (other[None, :] < width)
            seen = tl.load(lines + (line + other[None, :]), mask=is_pair, other=0) != 0
            own = tl.dot(query, tl.trans(own_keys), input_precision="ieee")
            own_values, taint = split_finite(own_values)
            own = tl.where(seen, own * scale + taint[None, :], NEGATIVE_INFINITY)
            peak, mass, total = _add_keys(own, own_values, peak, mass, total)

    mass = tl.maximum(mass, 1.0)  # It is less only for a row that saw no key.
    log_masses += first * HQ * splits
    partials += first * HQ * splits * E
    part = (node * HQ + head) * splits + split
    keeps_mass = node < tl.where(tl.program_id(1) < HK, width, 0)
    tl.store(log_masses + part, peak + tl.log(mass), mask=keeps_mass)
    is_output = (node[:, None] < width) & (output < E)
    tl.store(
        partials + (part[:, None] * E + output), total / mass[:, None], mask=is_output
    )


@triton.jit(
    do_not_specialize=["width", "splits"], do_not_specialize_on_alignment=["starts"]
)
def merge_splits_kernel(  # type: ignore[no-untyped-def]
    partials, log_masses, starts, sinks, outputs, width, splits,
    HQ: tl.constexpr, E: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    live, lane = row < width * HQ, tl.arange(0, LANES)[None, :]
    length = (tl.load(starts + request + 1) - tl.load(starts + request)).to(tl.int32)
    place = request * width * HQ + row

    # A sink is one more score, whose value is 0.
    peak = tl.full((ROWS, 1), -FLOAT_MAX, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + row % HQ).to(tl.float32)
    mass = tl.full((ROWS, 1), 1.0, tl.float32)
    total = tl.full((ROWS, LANES), 0.0, tl.float32)
    split, used = 0, _splits_used(length, splits)
    while split < used:
        part = place * splits + split
        log_mass = tl.load(log_masses + part, mask=live, other=0.0)
        partial = tl.load(partials + part * E + lane, mask=live & (lane < E), other=0.0)
        higher = tl.maximum(peak, log_mass)
        weight, kept = tl.exp(log_mass - higher), tl.exp(peak - higher)
        peak, mass, total = (
            higher,
            mass * kept + weight,
            total * kept + weight * partial,
        )
        split += 1
    tl.store(outputs + place * E + lane, total / mass, mask=live & (lane < E))


def tile_for(q: torch.Tensor, cache: torch.Tensor) -> AttentionTile | None:
    """None if `attend` cannot take these heads and dtypes on this card."""
    size = q.shape[2]
    if tiling.interpreted():  # It takes any.
        return AttentionTile(
            128, 128 if tiling.WIDE_TILES else 32, min(_lanes(size), 128)
        )
    dtypes = (str(x.dtype).removeprefix("torch.") for x in (q, cache))
    return attention_tile(tiling.architecture(), size, *dtypes)


def _lanes(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # tl.dot needs 16.


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    prefix: Prefix,
    mask: torch.Tensor,
    mask_starts: torch.Tensor,
    scale: float,
    outputs: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> None:
    """Fill `outputs` [B * W, HQ, E], which must be contiguous, in two launches.

    Args:
        q: [B * W, HQ, E], and `k` and `v` [B * W, HK, E], of the tree's nodes.
        mask: as `layout.py` writes it. Its prefix columns are not read.
        mask_starts: [B] or longer; where each request's block of the mask starts.
        sinks: [HQ], a score for each head that only adds to the softmax's denominator.
    """
    batch, (rows, heads, size) = len(prefix.starts) - 1, q.shape
    width, kv_heads = rows // batch, k.shape[1]
    if not q[0].is_contiguous():
        q = q.contiguous()
    if (tile := tile_for(q, prefix.keys)) is None:
        raise ValueError(
            f"this card has no tile for heads of {size} in {q.dtype} "
            f"with a cache in {prefix.keys.dtype}"
        )
    lanes, group_rows = _lanes(size), width * heads // kv_heads
    step = max(16, tiling.rows_per_program(group_rows, 128, on_gpu=tile.rows))
    tiles = triton.cdiv(group_rows, step)
    columns = kv_heads * triton.cdiv(size, tile.values)
    splits = min(_MOST_SPLITS, triton.cdiv(_PROGRAMS, batch * tiles * columns))
    if tiling.WIDE_TILES:
        splits = 1
    partials = q.new_empty((rows, heads, splits, size), dtype=torch.float32)
    log_masses = q.new_empty((rows, heads, splits), dtype=torch.float32)
    attend_kernel[batch * tiles, columns, splits](
        q, k.contiguous(), v.contiguous(), *prefix[:4], mask.view(torch.uint8), mask_starts,
        partials, log_masses, width, splits, tiles, scale, prefix.key_scale, prefix.value_scale,
        q.stride(0), prefix.keys.stride(0), prefix.values.stride(0), HQ=heads, HK=kv_heads, E=size,
        ROWS=step, KEYS=tile.keys, LANES=lanes, VALUES=tile.values,
        num_warps=8, num_stages=1, **tiling.ALL_REGISTERS,
    )  # fmt: skip
    step = tiling.rows_per_program(width * heads, lanes, on_gpu=4)
    merge_splits_kernel[batch, triton.cdiv(width * heads, step)](
        partials, log_masses, prefix.starts, sinks, outputs, width, splits,
        HQ=heads, E=size, ROWS=step, LANES=lanes,
    )  # fmt: skip


def attend_reference(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    prefix: Prefix,
    mask: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """A masked softmax over each request's prefix and tree, in float64."""
    lengths = prefix.starts.diff().tolist()
    width, group = len(q) // len(lengths), q.shape[1] // k.shape[1]
    blocks = mask.split([width * (length + width) for length in lengths])
    outputs = []
    for request, slots in enumerate(prefix.slots.split(lengths)):
        nodes = slice(request * width, (request + 1) * width)
        keys = torch.cat([prefix.keys.double()[slots] * prefix.key_scale, k[nodes]])
        values = torch.cat(
            [prefix.values.double()[slots] * prefix.value_scale, v[nodes]]
        )
        keys, values = (x.repeat_interleave(group, dim=1) for x in (keys, values))
        scores = torch.einsum("nhe,khe->hnk", q[nodes].double(), keys) * scale
        scores.masked_fill_(~blocks[request].view(width, -1), -torch.inf)
        if sinks is not None:
            scores = torch.cat(
                [scores, sinks[:, None, None].expand(-1, width, 1)], dim=2
            )
        weights = scores.softmax(2)[:, :, : len(keys)]
        outputs.append(torch.einsum("hnk,khe->nhe", weights, values))
    return torch.cat(outputs)
