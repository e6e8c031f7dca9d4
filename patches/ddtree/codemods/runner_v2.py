"""Leave the target's verify graphs to the DDTree worker, which captures them tier by tier."""

from patchkit.codemods import Tree

from .start_up import prepare_runner, run_at_width

RECAPTURE = """
if self.ddtree_stages:
    from sglang.srt.speculative.ddtree.stages import build_stages

    # It clears `ddtree_stages`, and calls this method for each tier.
    return build_stages(self)
"""


def apply(tree: Tree) -> None:
    runner = prepare_runner(tree)
    run_at_width(tree, runner, "init_attention_backends", "at_mean_width")
    no_graphs = "capture_decode_cuda_graph=False"
    run_at_width(tree, runner, "init_cuda_graphs", "at_mean_width", no_graphs)
    tree.find_function("ModelRunner.init_decode_cuda_graph", file=runner.path).prepend(RECAPTURE)
