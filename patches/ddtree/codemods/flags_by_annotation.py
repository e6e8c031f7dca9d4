"""Add DDTree's flags where SGLang makes its parser from annotated fields."""

from patchkit.codemods import Tree

FIELDS = """
speculative_ddtree_budget: A[int, ddtree_flags.BUDGET_HELP] = 64
speculative_ddtree_topk_cap: A[Optional[int], ddtree_flags.TOPK_CAP_HELP] = None
speculative_ddtree_schedule: A[str, ddtree_flags.SCHEDULE_HELP] = "auto"
speculative_ddtree_allow_hybrid_unsafe: A[bool, ddtree_flags.UNSAFE_HELP] = False
"""


def apply(tree: Tree) -> None:
    add_fields(tree, FIELDS)


def add_fields(tree: Tree, code: str) -> None:
    fields = tree.find_module("*.speculative_dflash_block_size")
    fields.add_import("from sglang.srt.speculative.ddtree import flags as ddtree_flags")
    fields.insert_after("speculative_dflash_block_size: A[...] = None", code)
