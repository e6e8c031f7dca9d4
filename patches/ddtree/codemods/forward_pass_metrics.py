"""Count DDTREE among the algorithms whose load is noted before a step's result is settled."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    reporter = tree.find_module("_SPEC_DECODE_SNAPSHOT_ALGORITHMS")
    reporter.replace(
        "(..., SpeculativeAlgorithm.DFLASH, ...)", "__old__ + (SpeculativeAlgorithm.DDTREE,)"
    )
