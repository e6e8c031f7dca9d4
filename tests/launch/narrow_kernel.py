"""Checks bfloat16 and fp8 under Triton's interpreter against torch's own arithmetic."""

import torch
import triton
import triton.language as tl

SIZE = 16


@triton.jit
def each_kind(a_ptr, b_ptr, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    a, b = tl.load(a_ptr + at), tl.load(b_ptr + at, at > 0, other=1.5)
    narrow = a.to(b.dtype)
    tl.store(out + at, narrow.to(tl.float32))
    tl.store(out + SIZE * SIZE + at, tl.dot(narrow, b))
    x, y = narrow.to(tl.bfloat16), b.to(tl.bfloat16)
    tl.store(out + 2 * SIZE * SIZE + at, x * y - 0.3)
    tl.store(out + 3 * SIZE * SIZE + at, tl.where(x < y, -x, y))
    tl.store(out + 4 * SIZE * SIZE + at, tl.sum(x, 1)[:, None] + tl.zeros_like(x))


torch.manual_seed(0)
for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
    a, b = torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE)
    b[0, 0] = 1.5
    b, got = b.to(dtype), torch.zeros(5, SIZE, SIZE)
    each_kind[(1,)](a, b, got, SIZE)
    x, y = a.to(dtype).bfloat16(), b.bfloat16()
    shift, sums = torch.tensor(0.3).bfloat16(), x.sum(1, keepdim=True).expand_as(x)
    wanted = [x, x.float() @ y.float(), x * y - shift, torch.where(x < y, -x, y), sums]
    torch.testing.assert_close(got, torch.stack([each.float() for each in wanted]))
    print(dtype)
