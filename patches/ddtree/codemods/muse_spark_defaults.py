"""Give DDTREE's drafter the backend and block that DFLASH's gets beside Muse Spark."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    defaults = tree.find_function("_apply_muse_spark_launch_defaults")
    defaults.replace(
        'cfg.speculative_algorithm == "DFLASH"', 'cfg.speculative_algorithm in ("DFLASH", "DDTREE")'
    )
