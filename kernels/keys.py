"""A float32 score and a 31-bit tag in one int64, so that a plain maximum finds both.

Keys order by score, then by lower tag. Ties thus break alike on every device and rank.
"""

import triton
import triton.language as tl

NEGATIVE_INFINITY = tl.constexpr(float("-inf"))
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
LOW_BITS = tl.constexpr(0x7FFFFFFF)
LOWEST_KEY = tl.constexpr(1 - (1 << 63))


@triton.jit
def comparable(values):  # type: ignore[no-untyped-def]
    """As float32, with NaN as -inf, +inf as the largest float, and one kind of zero."""
    values = values.to(tl.float32)
    values = tl.where(values == values, values, NEGATIVE_INFINITY)
    return tl.where(values == 0.0, 0.0, tl.minimum(values, FLOAT_MAX))


@triton.jit
def split_finite(rows):  # type: ignore[no-untyped-def]
    """`rows` with 0 for inf and NaN, and for each row NaN if it held either, or else 0.

    A product masks a row by a weight of 0, but 0 times inf is NaN. So a kernel multiplies the
    finite part, and adds the NaN only to the weights of the nodes that see the row.
    """
    finite = tl.abs(rows.to(tl.float32)) <= FLOAT_MAX
    cleaned = tl.where(finite, rows, 0.0).to(rows.dtype)
    return cleaned, tl.sum(tl.where(finite, 0.0, float("nan")), axis=1)


@triton.jit
def pack(scores, tags):  # type: ignore[no-untyped-def]
    bits = scores.to(tl.int32, bitcast=True)
    # Negative floats order backwards as integers.
    ordered = bits ^ ((bits >> 31) & LOW_BITS)
    return (ordered.to(tl.int64) << 32) | (tags ^ LOW_BITS).to(tl.int64)


@triton.jit
def unpack(keys):  # type: ignore[no-untyped-def]
    ordered = (keys >> 32).to(tl.int32)
    bits = ordered ^ ((ordered >> 31) & LOW_BITS)
    return bits.to(tl.float32, bitcast=True), keys.to(tl.int32) ^ LOW_BITS
