"""What the penalty history needs to know about a request."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .names import Req


def pool_index(req: Req) -> int | None:
    """The request's row of `req_to_token`; None once it has given that back."""
    return req.kv.req_pool_idx


def stop_tokens(req: Req) -> set[int]:
    """The tokens that SGLang's `min_new_tokens` holds back."""
    tokens = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    if req.tokenizer is not None:
        tokens.update(req.tokenizer.additional_stop_token_ids or ())
        if req.tokenizer.eos_token_id is not None:
            tokens.add(req.tokenizer.eos_token_id)
    return tokens
