"""Give DDTREE's drafter the backend and block that DFLASH's gets beside Muse Spark."""

from patchkit.codemods import Tree

DRAFTER = "cfg.speculative_draft_model_path"
EITHER = f"""
(
    cfg.speculative_algorithm in ("DFLASH", "DDTREE")
    and {DRAFTER}
)
"""


def apply(tree: Tree) -> None:
    defaults = tree.find_function("_apply_muse_spark_launch_defaults")
    defaults.replace(f'cfg.speculative_algorithm == "DFLASH" and {DRAFTER}', EITHER)
