"""Let a tree's backend say whether graphs are captured with a mask."""

from patchkit.codemods import Tree

TREE_POLICY = """
if hasattr(attn_backend, "ddtree_needs_mask"):
    # A tree needs its mask on every backend, FlashInfer and FlashAttention included.
    return type(attn_backend).__name__, attn_backend.ddtree_needs_mask
"""


def apply(tree: Tree) -> None:
    tree.find_function("resolve_dflash_verify_mask_policy").prepend(TREE_POLICY)
