"""Let the backends that verify trees capture their graphs on buffers that they share."""

from patchkit.codemods import Tree

from .names import PACKAGE

FIELD = """
# Set on the backends that verify DDTree's trees: the buffers of their CUDA graphs.
tier_buffers: Optional[TierBuffers] = None
"""
PAGE_TABLE = """
if self.tier_buffers is not None:
    kv_indices_buf = self.tier_buffers.page_table(max_bs)
"""
MASK = """
if self.tier_buffers is not None:
    self.tier_buffers.share_mask(self)
"""
BACKENDS = {
    "triton": "TritonAttnBackend",
    "flashinfer": "FlashInferAttnBackend",
    "flashattention": "FlashAttentionBackend",
}


def apply(tree: Tree) -> None:
    base = tree.find_class("AttentionBackend", file="srt/*/base_attn_backend.py")
    base.add_attribute(FIELD)
    base.import_from(f"{PACKAGE}.tier_buffers", "TierBuffers", typing_only=True)
    for module, name in BACKENDS.items():
        file = f"srt/layers/attention/{module}_backend.py"
        graphs = tree.find_function(f"{name}.init_cuda_graph_state", file=file)
        if graphs.count("kv_indices_buf is None"):
            graphs.prepend(PAGE_TABLE)
        graphs.append(MASK)
