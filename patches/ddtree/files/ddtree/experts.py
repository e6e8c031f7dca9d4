"""SGLang records routed experts by KV slot, so they move with an accepted path's KV."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from .compat.experts import experts_by_slot

if TYPE_CHECKING:
    import torch

    from .decode_step import DecodeStep


class PendingExperts(Protocol):
    """Under overlap scheduling, what the scheduler will record: a row for each node."""

    out_cache_loc: torch.Tensor
    topk: torch.Tensor


def move_experts(step: DecodeStep, pending: PendingExperts | None = None) -> None:
    length = min(step.accepted.rows.shape[1], step.tree.width)
    rows, slots = step.accepted.rows[:, :length], step.slots[:, :length]
    if pending is not None:
        pending.topk = pending.topk[rows].flatten(0, 1)
        pending.out_cache_loc = slots.flatten()
    elif (recorded := experts_by_slot()) is not None:
        # The forward pass has recorded them already, and has synchronized to do so.
        sources = step.slots[:, : step.tree.width].flatten()[rows]
        recorded[slots.cpu()] = recorded[sources.cpu()]
