"""Read the drafter's mask token from the top of its config too."""

from patchkit.codemods import Tree

from .names import PACKAGE

TOP_LEVEL = """
if mask_token_id is None and not drafter_config.builds_stock_drafter():
    mask_token_id = _cfg_get(draft_hf_config, "mask_token_id", None)
"""


def apply(tree: Tree) -> None:
    parse = tree.find_function("parse_dflash_draft_config")
    parse.insert_after('mask_token_id = dflash_cfg.get("mask_token_id", ...)', TOP_LEVEL)
    parse.import_from(PACKAGE, "drafter_config")
