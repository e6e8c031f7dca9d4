"""Leave the target's verify graphs to the DDTree worker, which captures them tier by tier."""

from patchkit.codemods import Tree

SKIP = """
if self.spec_algorithm.is_ddtree() and not self.is_draft_worker:
    capture_decode_cuda_graph = False  # DDTreeWorker captures them by tier.
"""
RECAPTURE = """
if hasattr(self, "ddtree_stages") and not hasattr(self.attn_backend, "ddtree_needs_mask"):
    from sglang.srt.speculative.ddtree.stages import build_stages

    return build_stages(self)  # Which comes back here for each tier.
"""


def apply(tree: Tree) -> None:
    graphs = tree.find_function("ModelRunner.init_cuda_graphs")
    graphs.prepend(SKIP)
    graphs.add_decorator("ddtree_memory.at_mean_width")
    backends = tree.find_function("ModelRunner.init_attention_backends", file=graphs.path)
    backends.add_decorator("ddtree_memory.at_mean_width")
    tree.find_function("ModelRunner.init_decode_cuda_graph", file=graphs.path).prepend(RECAPTURE)
    graphs.add_import("from sglang.srt.speculative.ddtree import memory as ddtree_memory")
