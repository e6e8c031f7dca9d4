"""Give DDTREE's drafter the backend that DFLASH's gets beside a Nemotron-H model."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    tree.find_function("_nemotron_h_overrides").add_item('(..., "DFLASH", ...)', '"DDTREE"')
