"""Count DDTREE among the algorithms that relay no hidden states between overlapped steps."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    relay = tree.find_function("spec_need_hidden_states")
    relay.add_item('(..., "DFLASH", ...)', '"DDTREE"')
