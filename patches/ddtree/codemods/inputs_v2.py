"""Make DDTree's inputs importable from beside DFlash's."""

from patchkit.codemods import Tree

EXPORT = """
def __getattr__(name):
    # On demand, because they subclass DFlashVerifyInput.
    if name in ("DDTreeDraftInput", "DDTreeVerifyInput"):
        from sglang.srt.speculative.ddtree import info as ddtree_info

        return getattr(ddtree_info, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
"""


def apply(tree: Tree) -> None:
    tree.find_module("DFlashVerifyInput").append(EXPORT)
