"""The requests that DDTree refuses, because it cannot answer them exactly."""

from __future__ import annotations

from typing import Any

# Fields of a request, or of its sampling parameters.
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


def validate_ddtree_request(req: Any, dflash_refusal: str | None) -> str | None:
    """Why DDTree cannot serve this request, given what DFlash said of it."""
    for field, name in REQUEST_FEATURES.items():
        values = (getattr(holder, field, None) for holder in (req, req.sampling_params))
        if any(value is not None and value is not False for value in values):
            return (
                f"DDTREE speculative decoding does not support {name}. "
                f"Send the request without {field}, or to a server without DDTREE."
            )
    # DDTree serves log-probabilities. Any refusal that a later SGLang adds holds for it too.
    return None if "return_logprob" in (dflash_refusal or "") else dflash_refusal
