"""Size the logits' all-gather by the schedule's largest step."""

from patchkit.codemods import Tree

from .names import PACKAGE


def apply(tree: Tree) -> None:
    sizing = tree.find_function("recommended_max_tokens", file="*/triton_symm_mem_ag.py")
    rows = f"from {PACKAGE}.memory import gathered_rows\n\ntokens = gathered_rows(tokens)"
    sizing.insert_after("tokens = ... * ...", f"\n{rows}")
