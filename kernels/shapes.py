"""The shapes for which the kernels with matrix tiles are known to compile and to fit.

Their shared memory depends on a model's heads and on the card. Any other shape goes to SGLang's
own kernel. This module imports nothing, so that argument checks can ask it.
"""

from typing import NamedTuple


class AttentionTile(NamedTuple):
    rows: int  # Query rows: nodes times the heads that share a KV head.
    keys: int  # Keys a round.
    values: int  # Channels of the output. Programs share out a wider head.


# By head size, for cards with 99 KiB of shared memory and with 227 KiB.
_SMALL_TILES = {
    64: AttentionTile(128, 32, 64),
    128: AttentionTile(128, 32, 128),
    256: AttentionTile(128, 32, 128),
    512: AttentionTile(32, 32, 256),
}
_LARGE_TILES = {
    64: AttentionTile(128, 64, 64),
    128: AttentionTile(128, 64, 128),
    256: AttentionTile(128, 64, 256),
    512: AttentionTile(64, 32, 256),
}
# With an fp8 cache, Triton keeps the queries in shared memory twice.
_SMALL_FP8_TILES = _SMALL_TILES | {256: AttentionTile(64, 32, 128)}
_FIRST_WITH_E4M3 = 89

ATTENTION_HEAD_SIZES = tuple(_SMALL_TILES)
# Of the model and of its KV cache.
ATTENTION_DTYPES = (
    ("bfloat16", "bfloat16"),
    ("bfloat16", "float8_e4m3fn"),
    ("bfloat16", "float8_e5m2"),
    ("float16", "float16"),
)
# Key size, value size and convolution taps of a gated-delta-net head.
RECURRENT_HEADS = ((128, 128, 4),)


def attention_tile(
    architecture: int, head_size: int, dtype: str, cache_dtype: str
) -> AttentionTile | None:
    """The tile for a compute capability such as 90, or None where the kernel must not run."""
    if (dtype, cache_dtype) not in ATTENTION_DTYPES:
        return None
    if cache_dtype == "float8_e4m3fn" and architecture < _FIRST_WITH_E4M3:
        return None
    small = _SMALL_TILES if cache_dtype == dtype else _SMALL_FP8_TILES
    by_generation = {8: small, 9: _LARGE_TILES, 10: _LARGE_TILES, 12: small}
    return by_generation.get(architecture // 10, {}).get(head_size)
