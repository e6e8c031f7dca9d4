"""DDTree's public API: the tree builder, and the kernels that work on its trees."""

from __future__ import annotations

import torch
import triton

from .ddtree.kernels.layout import MaskBuffer, write_layout
from .ddtree.kernels.move_kv import KVMover
from .ddtree.kernels.pack_mask import pack_mask
from .ddtree.kernels.tree import MAX_BUDGET, Tree, build_tree, build_tree_reference
from .ddtree.kernels.walk import Accepted, walk

__all__ = [
    "MAX_BUDGET",
    "Accepted",
    "KVMover",
    "MaskBuffer",
    "Tree",
    "build_ddtree_tree_from_topk",
    "pack_mask",
    "walk",
    "write_layout",
]


def build_ddtree_tree_from_topk(
    top_log_probs: torch.Tensor,
    top_token_ids: torch.Tensor,
    budget: int,
    root_tokens: torch.Tensor | None = None,
) -> Tree:
    """For each request, the tree of the `budget` likeliest prefixes.

    SGLang's `build_uno_tree_proposal` builds the same kind of tree. It is not used
    because it needs FlashInfer and the whole vocabulary on one rank, and gives EAGLE's
    candidate lists, which take another kernel to turn into parents.

    Args:
        top_log_probs: [batch, depth, k], best first at each drafted position.
        top_token_ids: [batch, depth, k].
        budget: nodes under the root, from 1 to `MAX_BUDGET`.
        root_tokens: [batch], the last committed tokens; by default 0.

    Returns:
        `token_ids`, `parents` and `depths`, each [batch, budget + 1]. Node 0 is the
        root, and a parent comes before its children. The root and any slot left
        unfilled have parent -1.
    """
    # Triton can read a CPU tensor only under its interpreter.
    unreachable = top_log_probs.is_cpu and not triton.knobs.runtime.interpret
    build = build_tree_reference if unreachable else build_tree
    return build(top_log_probs, top_token_ids, budget, root_tokens)
