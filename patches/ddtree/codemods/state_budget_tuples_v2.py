"""Set memory aside for whole node states, as many as the schedule needs."""

from patchkit.codemods import Tree

from .editing import PACKAGE, add_sorted_import

WIDTH = "max_speculative_num_draft_tokens()"
PRICE = "total_rest_memory -= extra_state_gb(self.mambaish_config)"
NO_TUPLES = """
if self.spec_algorithm.is_ddtree():
    return False  # Tuples are replayed along a chain.
"""


def apply(tree: Tree) -> None:
    tree.find_function("*._linear_lossless_verify_enabled").prepend(NO_TUPLES)
    budget = tree.find_function("*._handle_max_mamba_cache")
    budget.prepend(PRICE)
    budget.replace_statement(f"D = {WIDTH}", f"D = priced_width({WIDTH})")
    scratch = tree.find_function("*._spec_intermediate_bytes")
    scratch.replace(WIDTH, "priced_width(__old__)", count=2)
    add_sorted_import(tree, budget, f"{PACKAGE}.memory", "extra_state_gb, priced_width")
