"""Price a hybrid model's verify steps by the schedule."""

from patchkit.codemods import Tree

from .names import PACKAGE

TUPLES = "_linear_lossless_verify_enabled"
NO_TUPLES = """
if not can_use_compact_chain():
    return False
"""
SIZE = """
rest_memory = size_state_pool(
    self.{sizing},
    rest_memory,
    self.mambaish_config,
    self._calculate_mamba_ratio(),{compact}
)
"""


def apply(tree: Tree) -> None:
    sizing = "_handle_max_mamba_cache"
    if not tree.has(f"*.{sizing}", file="*kv_cache*"):
        sizing = sizing.lstrip("_")
    call = f"rest_memory = self.{sizing}(rest_memory)"
    profile = tree.find_function(containing=call, file="*kv_cache*")
    names, compact = ["size_state_pool"], ""
    if tree.has(f"*.{TUPLES}", file=profile.path):
        tree.find_function(f"*.{TUPLES}", file=profile.path).prepend(NO_TUPLES)
        names.append("can_use_compact_chain")
        compact = f"\n    compact_chain=self.{TUPLES}(),"
    profile.replace_statement(call, SIZE.format(sizing=sizing, compact=compact))
    profile.import_from(f"{PACKAGE}.memory", *names)
