"""Prints what a kernel full of implicit conversions computes under Triton's interpreter."""

import torch
import triton
import triton.language as tl


@triton.jit
def mix(source, out, scale, SIZE: tl.constexpr):
    row = tl.arange(0, SIZE)
    x = tl.load(source + row)
    wide = row.to(tl.int64) * 3_000_000_000 - 7
    grid = x[:, None] * row[None, :] + wide[:, None] % 5
    tl.store(out + row, x + 1)
    tl.store(out + SIZE + row, x * 0.5 - scale)
    tl.store(out + 2 * SIZE + row, (row - 5) // 2 + (row - 5) % 3 + row / 4)
    tl.store(out + 3 * SIZE + row, row * 1_000_000_007)  # Wraps around.
    tl.store(out + 4 * SIZE + row, tl.sum(grid, 1))
    tl.store(out + 5 * SIZE + row, tl.where((x > 1) | (row == 0), x * x, -x))
    tl.store(out + 6 * SIZE + row, (row.to(tl.float32) + 16_777_217) / 3 + (wide >> 3))


for dtype in (torch.float32, torch.float16, torch.int64, torch.int32, torch.int8):
    for size in (4, 8):
        result = torch.zeros(7 * size, dtype=torch.float64)
        mix[(2,)]((torch.arange(size) * 13.7 - 20).to(dtype), result, 3, size)
        print(result.tolist())
