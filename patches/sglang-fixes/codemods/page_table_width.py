"""Make a backend's page tables as long as a request's row, under speculation."""

from patchkit.codemods import Tree

WIDER = """
if not model_runner.spec_algorithm.is_none():
    # A step near the context limit attends to drafted tokens beyond it.
    self.max_context_len = model_runner.req_to_token_pool.req_to_token.shape[1]
"""
BACKENDS = {"flashattention": "FlashAttentionBackend", "trtllm_mha": "TRTLLMHAAttnBackend"}


def apply(tree: Tree) -> None:
    for module, name in BACKENDS.items():
        file = f"srt/layers/attention/{module}_backend.py"
        created = tree.find_function(f"{name}.__init__", file=file)
        created.insert_after("self.max_context_len = model_runner.model_config.context_len", WIDER)
