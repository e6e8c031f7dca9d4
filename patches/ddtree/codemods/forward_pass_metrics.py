"""Count DDTREE among the algorithms whose batch is recorded before a step changes it."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    reporter = tree.find_module("_SPEC_DECODE_SNAPSHOT_ALGORITHMS")
    reporter.add_item("(..., SpeculativeAlgorithm.DFLASH, ...)", "SpeculativeAlgorithm.DDTREE")
