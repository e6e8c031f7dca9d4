"""Open FlashAttention's window on both sides for a layer that is not causal."""

from patchkit.codemods import Tree

TWO_SIDED = """
if is_swa_layer and layer.attn_type == AttentionType.ENCODER_ONLY:
    window_size = (layer.sliding_window_size, layer.sliding_window_size)
"""


def apply(tree: Tree) -> None:
    extend = tree.find_function("FlashAttentionBackend.forward_extend")
    extend.insert_after("window_size = ... if is_swa_layer else ...", TWO_SIDED)
