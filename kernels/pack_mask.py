"""A tree mask as FlashInfer's kernels read it: eight cells to a byte, the lowest bit first.

Each request's block starts on a byte of its own. FlashInfer's packer reads the total size back from
the device to allocate its output. This one fills the buffers that a CUDA graph has captured.
"""

import torch
import triton
import triton.language as tl

from . import tiling

_PROGRAMS_A_REQUEST = 64
_BYTES_A_TILE = 256


@triton.jit(
    do_not_specialize=["width", "cells", "capacity"],
    do_not_specialize_on_alignment=["key_starts", "byte_starts"],
)
def pack_mask_kernel(  # type: ignore[no-untyped-def]
    mask, key_starts, packed, byte_starts, width, cells, capacity, BYTES: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    first_key = tl.load(key_starts + request).to(tl.int64)
    count = (tl.load(key_starts + request + 1) - first_key) * width
    size = (count + 7) // 8
    start = size * 0
    done = 0
    while done < request:
        earlier = done + tl.arange(0, 128)
        keys = tl.load(key_starts + earlier + 1, mask=earlier < request, other=0).to(
            tl.int64
        )
        keys -= tl.load(key_starts + earlier, mask=earlier < request, other=0)
        start += tl.sum((keys * width + 7) // 8, axis=0)
        done += 128
    if tl.program_id(1) == 0:
        tl.store(byte_starts + request, start)
        tl.store(
            byte_starts + request + 1,
            start + size,
            mask=request + 1 == tl.num_programs(0),
        )

    bit = tl.arange(0, 8)[None, :]
    offset = tl.program_id(1).to(tl.int64) * BYTES
    while offset < size:
        byte = offset + tl.arange(0, BYTES)
        cell = byte[:, None] * 8 + bit
        place = first_key * width + cell
        seen = tl.load(mask + place, mask=(cell < count) & (place < cells), other=1)
        bits = tl.sum(((seen != 0) & (cell < count)).to(tl.int32) << bit, axis=1)
        tl.store(
            packed + start + byte, bits, mask=(byte < size) & (start + byte < capacity)
        )
        offset += tl.num_programs(1) * BYTES


def pack_mask(
    mask: torch.Tensor,
    key_starts: torch.Tensor,
    width: int,
    packed: torch.Tensor,
    byte_starts: torch.Tensor,
) -> None:
    """Fill the fronts of `packed` and `byte_starts`, in one launch.

    Args:
        mask: bytes, a block [W, keys_b] for each request. Cells past its end count as true.
        key_starts: [N + 1], the running sum of keys_b from 0.
        packed: uint8. Nothing is written past its end.
        byte_starts: [N + 1] or longer; where each request's bits start, and where the last end.
    """
    if len(byte_starts) < len(key_starts):
        raise ValueError(
            f"byte_starts must hold {len(key_starts)} values, got {len(byte_starts)}"
        )
    if mask.element_size() != 1 or packed.dtype != torch.uint8:
        raise ValueError(f"masks must hold bytes, got {mask.dtype} and {packed.dtype}")
    programs = 1 if tiling.WIDE_TILES else _PROGRAMS_A_REQUEST
    pack_mask_kernel[len(key_starts) - 1, programs](
        mask.contiguous().view(torch.uint8), key_starts.contiguous(), packed, byte_starts,
        width, mask.numel(), packed.numel(), BYTES=_BYTES_A_TILE, **tiling.AMPLE_REGISTERS,
    )  # fmt: skip


def pack_mask_reference(
    mask: torch.Tensor, key_starts: torch.Tensor, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed bytes, and where each request's start."""
    parts, starts = [], [0]
    for block in mask.split((key_starts.diff() * width).tolist()):
        cells = torch.cat([block, block.new_zeros(-len(block) % 8)]).view(-1, 8)
        parts.append(
            (cells * 2 ** torch.arange(8, device=mask.device)).sum(1).to(torch.uint8)
        )
        starts.append(starts[-1] + len(cells))
    return torch.cat(parts), key_starts.new_tensor(starts)
