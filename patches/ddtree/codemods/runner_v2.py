"""Leave the target's verify graphs to the DDTree worker, which captures them tier by tier."""

from patchkit.codemods import Tree

SKIP = """
if self.spec_algorithm.is_ddtree() and not self.is_draft_worker:
    capture_decode_cuda_graph = False  # DDTreeWorker captures them for each budget.
"""


def apply(tree: Tree) -> None:
    tree.find_function("ModelRunner.init_cuda_graphs").prepend(SKIP)
