"""The requests that DDTree refuses, because it cannot answer them exactly."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .compat.names import Req

# Fields of a request or of its sampling parameters. Not every release has them all.
REQUEST_FEATURES = {
    "return_hidden_states": "returning hidden states",
    "return_routed_experts": "returning routed experts",
    "return_indexer_topk": "returning the indexer's choices",
    "return_sampling_mask": "returning the sampling mask",
}
GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")


def validate_ddtree_request(req: Req, grammar_backend: str | None) -> str | None:
    """Why DDTree cannot serve this request, or None if it can."""
    refused = {f: name for f, name in REQUEST_FEATURES.items() if _is_set(req, f)}
    # A tree needs a grammar that can step back, to try a sibling.
    if grammar_backend == "outlines" and any(_is_set(req, field) for field in GRAMMARS):
        fields = f"response_format, tool_choice, {', '.join(GRAMMARS)}"
        refused[f"a grammar ({fields})"] = "grammars with --grammar-backend outlines"
    if not refused:
        return None
    return (
        "DDTREE speculative decoding does not support "
        f"{' or '.join(refused.values())}. Send the request without "
        f"{' and '.join(refused)}, or to a server without DDTREE."
    )


def _is_set(req: Req, field: str) -> bool:
    values = (getattr(holder, field, None) for holder in (req, req.sampling_params))
    return any(value is not None and value is not False for value in values)
