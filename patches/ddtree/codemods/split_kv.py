"""Give a tree the split-KV verify that the Triton backend keeps for chains."""

from patchkit.codemods import Tree

from .names import PACKAGE

CHOICE = f"""
if self.needs_tree_mask:
    from {PACKAGE}.split_kv import verify_tree_fwd

    verify_fwd, verify_options = verify_tree_fwd, {{}}
"""


def apply(tree: Tree) -> None:
    extend = tree.find_function(containing="verify_options = {}", file="*/triton_backend.py")
    extend.insert_after("if self.verify_mla_draft_fwd is not None: ...", CHOICE)
