"""Count DDTREE among the algorithms that relay no hidden states between overlapped steps."""

from patchkit.codemods import Tree

from .editing import add_item


def apply(tree: Tree) -> None:
    relay = tree.find_function("spec_need_hidden_states")
    add_item(tree, relay, after='"DFLASH"', item='"DDTREE"')
