"""DDTree's public API: the tree builder."""

from __future__ import annotations

import torch
import triton

from .ddtree.kernels.tree import Tree, build_tree, build_tree_reference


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
        budget: nodes under the root, from 1 to 1024.
        root_tokens: [batch], the last committed tokens; by default 0.

    Returns:
        `token_ids`, `parents`, `depths` and `scores`, each [batch, budget + 1]. Node
        0 is the root, and a parent comes before its children. The root and any slot
        left unfilled have parent -1. A score is a prefix's log-probability.
    """
    # Triton can read a CPU tensor only under its interpreter.
    unreachable = top_log_probs.is_cpu and not triton.knobs.runtime.interpret
    build = build_tree_reference if unreachable else build_tree
    return build(top_log_probs, top_token_ids, budget, root_tokens)
