"""Let the backend of a tier say whether its CUDA graphs are captured with a mask."""

from patchkit.codemods import Tree

FIELD = """
# Set on the backends that DDTree builds: whether this one verifies a tree.
needs_tree_mask: Optional[bool] = None
"""
POLICY = """
if attn_backend.needs_tree_mask is not None:
    # A tree needs its mask on every backend, FlashInfer and FlashAttention too.
    return type(attn_backend).__name__, attn_backend.needs_tree_mask
"""


def apply(tree: Tree) -> None:
    tree.find_class("AttentionBackend", file="srt/*/base_attn_backend.py").add_attribute(FIELD)
    tree.find_function("resolve_dflash_verify_mask_policy").prepend(POLICY, below_imports=True)
