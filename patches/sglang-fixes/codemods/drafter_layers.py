"""Build the drafter's sliding, causal layers, and have FlashInfer plan their window."""

from patchkit.codemods import Tree

from .names import PACKAGE

ATTENTION = """
causal = drafter_config.is_causal(config, layer_id, stock=False)
self.attn = RadixAttention(
    num_heads=self.num_heads,
    head_dim=head_dim,
    scaling=self.scaling,
    num_kv_heads=self.num_kv_heads,
    layer_id=layer_id,
    sliding_window_size=drafter_config.layer_window(config, layer_id),
    attn_type=AttentionType.DECODER if causal else AttentionType.ENCODER_ONLY,
)
"""
MODEL_WINDOW = """
def get_attention_sliding_window_size(self) -> Optional[int]:
    return drafter_config.model_window(self.config)
"""
REMEMBER = """
self.drafter_window_size = None
if drafter_window.is_sliding_drafter(model_runner):
    self.drafter_window_size = model_runner.sliding_window_size
"""
GRAPH_INDICES = """
if self.drafter_window_size is not None:
    self.cuda_graph_kv_indices[0] = drafter_window.window_graph_indices(
        cuda_graph_kv_indices, self.drafter_window_size, max_bs, max_num_tokens
    )
"""
PLAN = """
if self.attn_backend.drafter_window_size is not None:
    return drafter_window.plan_draft_block(
        self,
        prefill_wrappers,
        req_pool_indices,
        seq_lens,
        seq_lens_sum,
        spec_info.draft_token_num,
    )
"""


def apply(tree: Tree) -> None:
    attention = tree.find_function("DFlashAttention.__init__")
    attention.replace_statement("self.attn = RadixAttention(...)", ATTENTION)
    attention.import_from(PACKAGE, "drafter_config")
    tree.find_class("DFlashDraftModel").add_method(MODEL_WINDOW, after="__init__")

    backend = tree.find_function("FlashInferAttnBackend.__init__")
    backend.insert_after("self.skip_prefill = ...", REMEMBER)
    backend.import_from(PACKAGE, "drafter_window")
    graphs = tree.find_function("FlashInferAttnBackend.init_cuda_graph_state")
    graphs.insert_after("self.cuda_graph_kv_indices = ...", GRAPH_INDICES)
    tree.find_function("FlashInferIndicesUpdaterPrefill.update_sliding_window").prepend(PLAN)
