"""Build trees from the logits that the drafter's CUDA graph leaves.

All tiers share the drafter's graphs, and the chain tier must pay for no top-k. So the
graph is DFlash's own, and a tree's top-k follows it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .compat.runtime import decode_graph_config
from .grammar import demote_forbidden
from .lm_head import dense_weight, shard_of
from .step import tree_from_logits

if TYPE_CHECKING:
    import torch

    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

    from .compat.draft_head import DraftHead
    from .drafter_config import LogitScale
    from .kernels.tree import Tree


class GraphLogits:
    """Create this before the drafter's graphs are captured."""

    def __init__(self, head: DraftHead, requests: int) -> None:
        shape = _largest_graph(requests), head.block_size - 1, len(head.weight)
        self._head, self._logits = head, head.weight.new_empty(shape)
        head.kept_logits = self._logits.flatten(0, 1)

    def tree(
        self,
        root_tokens: torch.Tensor,
        budget: int,
        topk_cap: int | None,
        tp_group: GroupCoordinator,
        first_masks: torch.Tensor | None,
        scale: LogitScale | None,
    ) -> Tree:
        logits = self._logits[: len(root_tokens)]
        if first_masks is not None:
            demote_forbidden(logits[:, 0], first_masks, self._head.org_vocab_start)
        return tree_from_logits(
            logits,
            root_tokens,
            budget,
            topk_cap,
            tp_group,
            first_token=self._head.org_vocab_start,
            valid=self._head.num_org,
            scale=scale,
        )


class PairLogits:
    """The same for a DFlash2 drafter. Create it before the graphs are captured.

    A quantized or padded head leaves no logits here, and nor do SGLang's fused and
    tuned kernels for the head. A tree then runs the head again.
    """

    def __init__(self, head: VocabParallelEmbedding, depth: int, requests: int) -> None:
        self._logits: torch.Tensor | None = None
        self._written = False
        weight, shard = dense_weight(head), shard_of(head)
        # DFlash2's top-k takes only contiguous rows.
        if weight is not None and shard.tokens == shard.columns:
            shape = _largest_graph(requests), depth, shard.columns
            self._logits = weight.new_empty(shape)
            head.draft_logits_buffer = self._buffer

    def _buffer(self, rows: int) -> torch.Tensor | None:
        assert self._logits is not None
        flat = self._logits.flatten(0, 1)
        if rows > len(flat):
            return None
        self._written = True
        return flat[:rows]

    def of_batch(self, requests: int) -> torch.Tensor | None:
        """What the latest replay left: [requests, depth, columns]."""
        if self._logits is None or not self._written:
            return None
        return self._logits[:requests]


def _largest_graph(requests: int) -> int:
    """A batch is padded to the next size that has a graph."""
    sizes = decode_graph_config().bs or [1]
    return min((size for size in sizes if size >= requests), default=max(sizes))
