"""Let the drafter's config say which of its layers are causal."""

from patchkit.codemods import Tree

from .names import PACKAGE

CAUSALITY = """
causal = drafter_config.is_causal(
    config, layer_id, stock=self.attn_type == AttentionType.DECODER
)
self.attn_type = AttentionType.DECODER if causal else AttentionType.ENCODER_ONLY
"""


def apply(tree: Tree) -> None:
    constructor = tree.find_function("DFlashAttention.__init__")
    constructor.insert_before("self.attn = RadixAttention(...)", CAUSALITY)
    constructor.import_from(PACKAGE, "drafter_config")
