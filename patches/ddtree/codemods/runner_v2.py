"""Leave the target's verify graphs to the DDTree worker, which captures them tier by tier."""

from patchkit.codemods import Tree

SKIP = """
if self.spec_algorithm.is_ddtree() and not self.is_draft_worker:
    capture_decode_cuda_graph = False  # DDTreeWorker captures them by tier.
"""


def apply(tree: Tree) -> None:
    graphs = tree.find_function("ModelRunner.init_cuda_graphs")
    graphs.prepend(SKIP)
    graphs.add_decorator("ddtree_memory.at_mean_width")
    backends = tree.find_function("ModelRunner.init_attention_backends", file=graphs.path)
    backends.add_decorator("ddtree_memory.at_mean_width")
    graphs.add_import("from sglang.srt.speculative import ddtree_memory")
