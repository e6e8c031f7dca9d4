"""Build trees from the logits that the drafter's CUDA graph leaves.

All tiers share the drafter's graphs, and the chain tier must pay for no top-k. So the
graph is DFlash's own, and a tree's top-k follows it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .compat.draft_head import DraftHead
from .compat.drafter_classes import selector_of
from .compat.runtime import decode_graph_config
from .lm_head import dense_weight, shard_of
from .step_memory import largest_graph

if TYPE_CHECKING:
    import torch


def keep_logits(
    sampler: object, draft_model: torch.nn.Module, depth: int, requests: int
) -> GraphLogits | PairLogits | None:
    """Have `sampler` keep its logits, if it can. Call it before its graphs are made."""
    requests = largest_graph(decode_graph_config().bs or [1], requests)
    if isinstance(sampler, DraftHead):
        return GraphLogits(sampler, depth, requests)
    if selector_of(draft_model) is None:
        return None
    head = draft_model.lm_head
    if isinstance(head, VocabParallelEmbedding):
        logits = PairLogits(head, depth, requests)
        draft_model.keep_logits = logits.buffer  # type: ignore[assignment]
        return logits
    return None


class GraphLogits:
    """The logits of a DFlash drafter's head."""

    def __init__(self, head: DraftHead, depth: int, requests: int) -> None:
        shape = requests, depth, len(head.weight)
        self._logits: torch.Tensor = head.weight.new_empty(shape)
        head.kept_logits = self._logits.flatten(0, 1)

    def of_batch(self, requests: int) -> torch.Tensor:
        """What the latest replay left: [requests, depth, columns]."""
        return self._logits[:requests]


class PairLogits:
    """The same for a DFlash2 drafter.

    A quantized or padded head leaves no logits here, and nor do SGLang's fused and
    tuned kernels for the head. A tree then runs the head again.
    """

    def __init__(self, head: VocabParallelEmbedding, depth: int, requests: int) -> None:
        self._logits: torch.Tensor | None = None
        self._written = False
        weight, shard = dense_weight(head), shard_of(head)
        # DFlash2's top-k takes only contiguous rows.
        if weight is not None and shard.tokens == shard.columns:
            shape = requests, depth, shard.columns
            self._logits = weight.new_empty(shape)

    def buffer(self, rows: int) -> torch.Tensor | None:
        """Where the drafter is to write this many rows, if they fit."""
        if self._logits is None:
            return None
        flat = self._logits.flatten(0, 1)
        if rows > len(flat):
            return None
        self._written = True
        return flat[:rows]

    def of_batch(self, requests: int) -> torch.Tensor | None:
        if self._logits is None or not self._written:
            return None
        return self._logits[:requests]
