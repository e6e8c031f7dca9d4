"""Count DDTREE among the algorithms that honour --speculative-draft-window-size."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    handler = tree.find_function("handle_speculative_decoding")
    handler.add_item('(..., "DFLASH")', '"DDTREE"')
