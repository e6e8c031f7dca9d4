"""Move the accepted path's KV to the front of each request's verify window."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from . import tiling

_WORDS = {4: tl.int32, 2: tl.int16, 1: tl.int8}


@triton.jit(
    do_not_specialize=["buffers", "width", "columns"],
    do_not_specialize_on_alignment=["slots", "window_slots"],
)
def move_kv_kernel(  # type: ignore[no-untyped-def]
    table, path, slots, window_slots, buffers, width, columns,
    WORD: tl.constexpr, BUFFERS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    buffer = tl.program_id(1) * BUFFERS + tl.arange(0, BUFFERS)[:, None]
    word = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    known = buffer < buffers
    base = tl.load(table + 4 * buffer, mask=known, other=0).to(tl.pointer_type(WORD))
    stride = tl.load(table + 4 * buffer + 1, mask=known, other=0)
    inside = word < tl.load(table + 4 * buffer + 2, mask=known, other=0)
    windowed = tl.load(table + 4 * buffer + 3, mask=known, other=0) != 0

    # The path rises, so in this order a slot is read before any later move overwrites it.
    place = 1
    node = tl.load(path + request * columns + 1, mask=columns > 1, other=-1)
    while node >= 0:
        if node != place:
            here, there = request * width + node, request * width + place
            source = tl.where(
                windowed, tl.load(window_slots + here), tl.load(slots + here)
            )
            target = tl.where(
                windowed, tl.load(window_slots + there), tl.load(slots + there)
            )
            values = tl.load(base + source.to(tl.int64) * stride + word, mask=inside)
            tl.store(base + target.to(tl.int64) * stride + word, values, mask=inside)
            tl.debug_barrier()
        place += 1
        node = tl.load(path + request * columns + place, mask=place < columns, other=-1)


class KVMover:
    """Moves slots in all of a cache's buffers at once.

    Each buffer is [slots, ...] with contiguous slots, of any dtype and size. `window_buffers`
    belong to a sliding-window pool, which numbers its slots apart.
    """

    def __init__(
        self,
        buffers: Sequence[torch.Tensor],
        window_buffers: Sequence[torch.Tensor] = (),
    ) -> None:
        # The table holds bare addresses; this keeps their memory alive.
        self._buffers = [*buffers, *window_buffers]
        self._windowed = bool(window_buffers)
        if not self._buffers or not all(x[0].is_contiguous() for x in self._buffers):
            raise ValueError(
                "moving KV needs buffers of shape [slots, ...] with contiguous slots"
            )
        spans = [
            (
                x.data_ptr(),
                x.stride(0) * x.element_size(),
                x[0].numel() * x.element_size(),
            )
            for x in self._buffers
        ]
        unit = next(
            size
            for size in _WORDS
            if all(n % size == 0 for span in spans for n in span)
        )
        self._word = _WORDS[unit]
        self._longest = max(size for _, _, size in spans) // unit
        self._table = torch.tensor(
            [
                (address, stride // unit, size // unit, index >= len(buffers))
                for index, (address, stride, size) in enumerate(spans)
            ],
            dtype=torch.int64,
            device=self._buffers[0].device,
        )

    def move(
        self,
        path: torch.Tensor,
        slots: torch.Tensor,
        window_slots: torch.Tensor | None = None,
    ) -> None:
        """Copy slot `slots[b, path[b, i]]` to `slots[b, i]` in every buffer, in one launch.

        `path` [B, L] is `Accepted.path`; `slots` and `window_slots` are [B, W], or that flattened.
        """
        if self._windowed and window_slots is None:
            raise ValueError(
                "sliding-window buffers need their own slots: pass window_slots"
            )
        batch, columns = path.shape
        count = len(self._buffers)
        # One block and one type of slot, so that a stand-in for any cache compiles the
        # same kernel. Early releases number window slots in 32 bits.
        block = 512
        step = tiling.rows_per_program(count, block)
        slots = slots.contiguous()
        window = slots if window_slots is None else window_slots.to(slots.dtype)
        move_kv_kernel[batch, triton.cdiv(count, step), triton.cdiv(self._longest, block)](
            self._table, path.contiguous(), slots, window.contiguous(),
            count, slots.numel() // max(batch, 1), columns,
            WORD=self._word, BUFFERS=step, BLOCK=block,
        )  # fmt: skip


def move_kv_reference(
    buffers: Sequence[torch.Tensor], path: torch.Tensor, slots: torch.Tensor
) -> None:
    request, place = (path >= 0).nonzero(as_tuple=True)
    slots = slots.view(len(path), -1).long()
    for buffer in buffers:
        buffer[slots[request, place]] = buffer[slots[request, path[request, place]]]
