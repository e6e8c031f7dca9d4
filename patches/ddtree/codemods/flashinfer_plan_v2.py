"""Hand a tree's replays the FlashInfer plan that the chain's use, which reads host lengths."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    backend = tree.find_class("FlashInferAttnBackend", file="*/flashinfer_backend.py")
    backend.add_member("ddtree_host_plan = staticmethod(fast_prefill_plan)")
