"""Set memory aside for as many node states as the schedule needs."""

from patchkit.codemods import Tree

from .editing import PACKAGE, add_sorted_import

WIDTH = "(...).speculative_num_draft_tokens"
PRICE = "total_rest_memory -= extra_state_gb(self.mambaish_config)"


def apply(tree: Tree) -> None:
    budget = tree.find_function(containing=f"D = {WIDTH}", file="*kv_cache*")
    budget.prepend(PRICE)
    # One in each of the three ways to size the pool, and one in an assertion.
    budget.replace(WIDTH, "priced_width(__old__)", count=4)
    add_sorted_import(tree, budget, f"{PACKAGE}.memory", "extra_state_gb, priced_width")
