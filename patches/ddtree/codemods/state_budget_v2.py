"""Set memory aside for as many node states as the schedule needs."""

from patchkit.codemods import Tree

WIDTH = "(...).speculative_num_draft_tokens"


def apply(tree: Tree) -> None:
    budget = tree.find_function(containing=f"D = {WIDTH}", file="*kv_cache*")
    budget.prepend("from sglang.srt.speculative.ddtree_memory import priced_width")
    # One in each of the three ways to size the pool, and one in an assertion.
    budget.replace(WIDTH, "priced_width(__old__)", count=4)
