"""Let algorithms that plugins register answer `is_ddtree()`, as the built-in ones do."""

from patchkit.codemods import Tree

IS_DDTREE = """
def is_ddtree(self) -> bool:
    return False
"""


def apply(tree: Tree) -> None:
    tree.find_class("CustomSpecAlgo").add_method(IS_DDTREE, after="is_dflash")
