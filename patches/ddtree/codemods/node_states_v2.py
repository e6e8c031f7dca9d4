"""Allocate a hybrid model's states for each node by the schedule."""

from patchkit.codemods import Tree

SHAPE = """
if speculative_num_draft_tokens is not None:
    from sglang.srt.speculative.ddtree.memory import node_state_shape

    speculative_num_draft_tokens, speculative_eagle_topk = node_state_shape(
        spec_state_size, speculative_num_draft_tokens, speculative_eagle_topk
    )
"""


def apply(tree: Tree) -> None:
    tree.find_function("MambaPool.__init__", file="*/memory_pool.py").prepend(SHAPE)
