"""The requests that DDTree refuses, because it cannot answer them exactly."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .compat.names import Req

# Fields of a request or of its sampling parameters. Not every release has them all.
REQUEST_FEATURES = {
    "json_schema": "grammar-constrained decoding",
    "regex": "grammar-constrained decoding",
    "ebnf": "grammar-constrained decoding",
    "structural_tag": "grammar-constrained decoding",
    "custom_logit_processor": "custom logit processors",
    "return_hidden_states": "returning hidden states",
    "return_routed_experts": "returning routed experts",
    "return_indexer_topk": "returning the indexer's choices",
    "return_sampling_mask": "returning the sampling mask",
}


def validate_ddtree_request(req: Req) -> str | None:
    """Why DDTree cannot serve this request, or None if it can."""
    fields = [field for field in REQUEST_FEATURES if _is_set(req, field)]
    if not fields:
        return None
    return (
        "DDTREE speculative decoding does not support "
        f"{' or '.join(REQUEST_FEATURES[field] for field in fields)}. Send the request "
        f"without {' and '.join(fields)}, or to a server without DDTREE."
    )


def _is_set(req: Req, field: str) -> bool:
    values = (getattr(holder, field, None) for holder in (req, req.sampling_params))
    return any(value is not None and value is not False for value in values)
