"""The target's LM head, which gives the drafter's logits too."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

if TYPE_CHECKING:
    from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

# Gemma 4 ties its head to a plain embedding, which every rank holds whole.
LMHead: TypeAlias = "VocabParallelEmbedding | torch.nn.Embedding"

_UNQUANTIZED = (torch.float16, torch.bfloat16, torch.float32)


class Shard(NamedTuple):
    """A rank's part of the vocabulary, less the tokens that an adapter added."""

    first_token: int
    tokens: int
    # With padding, so that every rank has as many.
    columns: int
    replicated: bool = False

    @classmethod
    def whole(cls, tokens: int) -> Shard:
        return cls(0, tokens, tokens, replicated=True)


def shard_of(head: LMHead) -> Shard:
    if isinstance(head, torch.nn.Embedding):
        return Shard.whole(head.num_embeddings)
    indices = head.shard_indices
    return Shard(
        indices.org_vocab_start_index,
        indices.num_org_elements,
        indices.num_org_elements_padded,
    )


def dense_weight(head: LMHead) -> torch.Tensor | None:
    """None for a quantized head, which may have no `weight` at all."""
    weight = getattr(head, "weight", None)
    return weight if weight is not None and weight.dtype in _UNQUANTIZED else None


def project(hidden: torch.Tensor, head: LMHead) -> torch.Tensor:
    """Logits [B, D, columns] of this rank's shard, for hidden states [B, D, H]."""
    rows, weight = hidden.flatten(0, 1), dense_weight(head)
    if weight is not None:
        logits = torch.matmul(rows.to(weight.dtype), weight.T)
    else:
        assert not isinstance(head, torch.nn.Embedding)
        logits = head.quant_method.apply(head, rows, None)
    return logits[:, : shard_of(head).columns].unflatten(0, hidden.shape[:2])
