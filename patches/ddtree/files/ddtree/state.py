"""Keep the target's state for the accepted path: its KV, and a hybrid model's recurrent state."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from .kernels.move_kv import KVMover

_KV_BUFFERS = (
    "k_buffer",
    "v_buffer",
    "kv_buffer",
    "k_scale_buffer",
    "v_scale_buffer",
    "kv_scale_buffer",
)


class PathMover:
    """Moves the accepted nodes' KV to the first slots of the step, where a chain's would be."""

    def __init__(self, pool: Any) -> None:
        window_pool = getattr(pool, "swa_kv_pool", None)
        self._to_window = None if window_pool is None else pool.translate_loc_from_full_to_swa
        self._mover = KVMover(
            _buffers_of(getattr(pool, "full_kv_pool", pool)),
            () if window_pool is None else _buffers_of(window_pool),
        )

    def move(self, path: torch.Tensor, slots: torch.Tensor) -> None:
        """`path` is [batch, length] and `slots` is the step's flat `out_cache_loc`."""
        shape = (len(path), -1)
        window_slots = None if self._to_window is None else self._to_window(slots).view(shape)
        self._mover.move(path, slots.view(shape), window_slots)


def _buffers_of(pool: Any) -> list[torch.Tensor]:
    lists = [getattr(pool, name, None) for name in _KV_BUFFERS]
    by_slot = getattr(pool, "kv_cache_layout", "nhd") == "nhd"
    if not by_slot or all(layers is None for layers in lists):
        raise ValueError(
            f"DDTREE cannot move KV in a {type(pool).__name__}. Use --speculative-algorithm DFLASH."
        )
    return [layer for layers in lists if layers is not None for layer in layers]


def node_state_view(mamba_cache: Any, rows: int, width: int) -> Any:
    """`mamba_cache` with its per-node states shaped [layers, rows, width, ...].

    They are dead between steps, so every tier of the schedule views the same memory.
    """

    def view(states: torch.Tensor) -> torch.Tensor:
        shape = (states.shape[0], rows, width, *states.shape[3:])
        return states.view(-1)[: math.prod(shape)].view(shape)

    return dataclasses.replace(
        mamba_cache,
        intermediate_ssm=view(mamba_cache.intermediate_ssm),
        intermediate_conv_window=[view(w) for w in mamba_cache.intermediate_conv_window],
    )


def last_node(path: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """[batch]: the node whose state the request goes on from."""
    return path.gather(1, lengths.long()[:, None] - 1).squeeze(1)


def checkpoint_node(
    path: torch.Tensor, lengths: torch.Tensor, prefix_lens: torch.Tensor, interval: int
) -> torch.Tensor:
    """[batch]: the node that ends the last multiple of `interval` reached in this step, or -1."""
    to_boundary = (prefix_lens + lengths) // interval * interval - prefix_lens
    return torch.where(to_boundary > 0, last_node(path, to_boundary.clamp(min=1)), -1)
