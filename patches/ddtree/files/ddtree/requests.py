"""The requests that DDTree refuses, because it cannot answer them exactly."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .compat.names import Req

GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")


def validate_ddtree_request(req: Req, grammar_backend: str | None) -> str | None:
    """Why DDTree cannot serve this request, or None if it can."""
    refused = {}
    # DFlash refuses these too, or else drops a decode step's hidden states.
    if req.return_hidden_states:
        refused["return_hidden_states"] = "returning hidden states"
    # A tree needs a grammar that can step back, to try a sibling.
    grammars = (getattr(req.sampling_params, field) for field in GRAMMARS)
    if grammar_backend == "outlines" and any(each is not None for each in grammars):
        fields = f"response_format, tool_choice, {', '.join(GRAMMARS)}"
        refused[f"a grammar ({fields})"] = "grammars with --grammar-backend outlines"
    if not refused:
        return None
    return (
        "DDTREE speculative decoding does not support "
        f"{' or '.join(refused.values())}. Send the request without "
        f"{' and '.join(refused)}, or to a server without DDTREE."
    )
