"""Grammar masks for a draft tree: one row for each node, after that node's own path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch

if TYPE_CHECKING:
    from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject

    from .compat.names import Req

# A mask has one bit for each token, 32 to an int32. A set bit allows the token.
_ALL_ALLOWED = -1
# Far below any real logit. It is finite, so a shard with no allowed token has no NaN.
_FORBIDDEN_LOGIT = -1e4


def active_grammars(reqs: Sequence[Req]) -> dict[int, BaseGrammarObject]:
    """By row of the batch, each grammar that still constrains its request."""
    # A request waits outside any batch while its grammar is still a Future.
    grammars = [cast("BaseGrammarObject | None", req.grammar) for req in reqs]
    return {
        row: grammar
        for row, grammar in enumerate(grammars)
        if grammar is not None and not (grammar.finished or grammar.is_terminated())
    }


def new_masks(grammar: BaseGrammarObject, rows: int, vocab_size: int) -> torch.Tensor:
    """Masks on the host that allow everything. Some backends reuse their buffer."""
    masks: torch.Tensor = grammar.allocate_vocab_mask(vocab_size, rows, "cpu")
    return masks.fill_(_ALL_ALLOWED)


def next_token_masks(
    reqs: Sequence[Req], vocab_size: int, device: torch.device
) -> torch.Tensor | None:
    """The mask of each request's next token, or None if no request has a grammar."""
    if not (grammars := active_grammars(reqs)):
        return None
    # Not the backend's buffer, which the verify step may refill before this copy ends.
    masks = torch.full(
        (len(reqs), -(-vocab_size // 32)),
        _ALL_ALLOWED,
        dtype=torch.int32,
        device="cpu",
        pin_memory=device.type == "cuda",
    )
    for row, grammar in grammars.items():
        grammar.fill_vocab_mask(masks, row)
    return masks.to(device, non_blocking=True)


def demote_forbidden(
    logits: torch.Tensor, masks: torch.Tensor, first_token: int
) -> None:
    """Keep forbidden tokens out of a draft. Column 0 of `logits` is `first_token`."""
    columns = max(0, min(logits.shape[1], masks.shape[1] * 32 - first_token))
    tokens = torch.arange(first_token, first_token + columns, device=logits.device)
    forbidden = (masks[:, tokens // 32] >> (tokens % 32)) & 1 == 0
    logits[:, :columns].masked_fill_(forbidden, _FORBIDDEN_LOGIT)
