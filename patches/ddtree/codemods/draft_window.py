"""Count DDTREE among the algorithms that honour --speculative-draft-window-size."""

from patchkit.codemods import Tree

from .editing import add_item


def apply(tree: Tree) -> None:
    handler = tree.find_function("handle_speculative_decoding")
    add_item(tree, handler, after='"DFLASH"', item='"DDTREE"', at_end=True)
