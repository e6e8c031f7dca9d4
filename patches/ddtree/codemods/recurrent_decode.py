"""Start DDTREE on Triton's recurrent kernel where FlashInfer's cannot take the state's dtype."""

import ast

from patchkit.codemods import Tree
from patchkit.errors import DoesNotFit

from .arguments import if_ddtree

REFUSAL = "--linear-attn-decode-backend flashinfer on SM100+ requires"


def apply(tree: Tree) -> None:
    if tree.has("handle_linear_attn_backend", file="srt/arg_groups/*"):
        handler = tree.find_function("handle_linear_attn_backend", file="srt/arg_groups/*")
        args, again = "server_args", f"{handler.name}(server_args)"
    else:
        handler = tree.find_function("ServerArgs._handle_linear_attn_backend")
        args, again = "self", "self._handle_linear_attn_backend()"
    raises = (ast.unparse(node) for node in ast.walk(handler.node) if isinstance(node, ast.Raise))
    if (refusal := next((code for code in raises if REFUSAL in code), None)) is None:
        raise DoesNotFit(f"{handler} does not say `{REFUSAL}`")
    retry = f"decode_with_triton({args})", f"return {again}"
    handler.insert_before(refusal, if_ddtree(args, "args", "decode_with_triton", *retry))
