"""Leave the target's verify graphs to the DDTree worker, which captures them tier by tier."""

from patchkit.codemods import Tree

from .names import PACKAGE

STAGES = """
# DDTree only: the attention backend and CUDA graphs of each tier of its schedule.
ddtree_stages: tuple[Stage, ...] = ()
"""
SKIP = """
if is_tree_target(self):
    capture_decode_cuda_graph = False  # DDTreeWorker captures them by tier.
"""
RECAPTURE = """
if self.ddtree_stages:
    from sglang.srt.speculative.ddtree.stages import build_stages

    # It clears `ddtree_stages`, and calls this method for each tier.
    return build_stages(self)
"""


def apply(tree: Tree) -> None:
    graphs = tree.find_function("ModelRunner.init_cuda_graphs")
    graphs.prepend(SKIP, below_imports=True)
    graphs.add_decorator("at_mean_width")
    backends = tree.find_function("ModelRunner.init_attention_backends", file=graphs.path)
    backends.add_decorator("at_mean_width")
    tree.find_function("ModelRunner.init_decode_cuda_graph", file=graphs.path).prepend(RECAPTURE)
    tree.find_class("ModelRunner", file=graphs.path).add_attribute(STAGES)
    graphs.import_from(f"{PACKAGE}.memory", "at_mean_width")
    graphs.import_from(f"{PACKAGE}.tiers", "Stage", "is_tree_target")
