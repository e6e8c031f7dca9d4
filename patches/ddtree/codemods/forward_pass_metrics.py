"""Count DDTREE among the algorithms whose batch is recorded before a step changes it."""

from patchkit.codemods import Tree

from .editing import add_item


def apply(tree: Tree) -> None:
    reporter = tree.find_module("_SPEC_DECODE_SNAPSHOT_ALGORITHMS")
    add_item(
        tree, reporter, after="SpeculativeAlgorithm.DFLASH", item="SpeculativeAlgorithm.DDTREE"
    )
