"""Allocate a hybrid model's verify scratch by the schedule."""

from patchkit.codemods import Tree

TUPLES = "enable_linear_lossless_verify"
SHAPE = """
if speculative_num_draft_tokens is not None:
    from sglang.srt.speculative.ddtree.memory import node_state_shape

    speculative_num_draft_tokens, speculative_eagle_topk = node_state_shape(
        spec_state_size,
        speculative_num_draft_tokens,
        speculative_eagle_topk,{compact}
    )
"""


def apply(tree: Tree) -> None:
    pool = tree.find_function("MambaPool.__init__", file="*/memory_pool.py")
    compact = f"\n        compact_chain={TUPLES}," if pool.count(TUPLES) else ""
    pool.prepend(SHAPE.format(compact=compact))
