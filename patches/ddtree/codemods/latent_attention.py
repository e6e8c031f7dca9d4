"""Have latent attention lay out its queries for the backend that verifies the tree."""

from patchkit.codemods import Tree

CONTEXT = "srt/model_executor/forward_context.py"
CHOICE = """
if {backend}.needs_tree_mask:
    # DDTree verifies this model's trees on Triton, whatever serves the rest.
    attention_backend = "triton"
"""


def apply(tree: Tree) -> None:
    dispatch = tree.find_function(
        "DeepseekV2AttentionMLA.dispatch_attn_forward_method", file="srt/models/deepseek_v2.py"
    )
    if dispatch.count("backend = get_attn_backend()"):
        backend = "backend"
    elif tree.exists(CONTEXT):
        backend = "get_attn_backend()"
        module = "sglang.srt.model_executor.forward_context"
        dispatch.import_from(module, "get_attn_backend")
    else:
        backend = "forward_batch.attn_backend"
    chosen = "self.current_attention_backend = attention_backend"
    dispatch.insert_before(chosen, CHOICE.format(backend=backend))
