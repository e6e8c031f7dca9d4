"""Compile DDTree's kernels at start-up, so that no request waits for the compiler.

Capturing a CUDA graph compiles the kernels inside the forward pass. Those around it are
compiled here, by running each tier's step on stand-in tensors of the real types.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import triton

from sglang.srt.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from .kernels.move_kv import KVMover
from .kernels.pack_mask import pack_mask
from .kernels.pair_tree import build_pair_tree
from .kernels.penalties import Penalties
from .layout import chain_layout
from .lm_head import Shard, shard_of
from .recurrent import TreeRecurrence
from .sampling import Sampling
from .step import accept_tree, tree_from_logits

if TYPE_CHECKING:
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.model_executor.model_runner import ModelRunner

    from .drafter_config import LogitScale
    from .kernels.tree import Tree
    from .pair_drafter import Selector
    from .settings import SpecArgs
    from .tiers import Stage

# Triton's interpreter compiles nothing.
COMPILES: bool = not triton.knobs.runtime.interpret


def compile_kernels(
    runner: ModelRunner,
    args: SpecArgs,
    tp_group: GroupCoordinator,
    scale: LogitScale | None,
    selector: Selector | None = None,
    path_width: int | None = None,
) -> None:
    """Every rank must call this. It writes to no cache."""
    if not COMPILES:
        return
    config = runner.model_config
    vocab_size, depth = config.vocab_size, args.speculative_dflash_block_size - 1
    shard = _head_shard(runner)
    group = None if shard.replicated else tp_group
    shape = 1, depth, shard.columns
    drafts = torch.zeros(shape, dtype=config.dtype, device=runner.device)
    roots = drafts.new_zeros(1, dtype=torch.int64)
    vocabulary = shard.first_token, shard.tokens

    def draft(budget: int, cap: int | None) -> Tree:
        if selector is None:
            return tree_from_logits(
                drafts, roots, budget, cap, group, *vocabulary, scale
            )
        k = selector.top_k
        # For its top-k.
        tree_from_logits(drafts, roots, k, None, group, *vocabulary, scale)
        scores = drafts.new_zeros((1, depth, k, k), dtype=torch.float32)
        ids = roots.new_zeros((1, depth, k))
        return build_pair_tree(scores, ids, budget, roots, scores.new_zeros((1, depth)))

    for stage in runner.ddtree_stages:
        tier = stage.tier
        tree = draft(tier.budget, tier.topk_cap(args.speculative_ddtree_topk_cap))
        _lay_out(stage, tree)
        new = tree.parents.new_zeros
        logits = new((tree.width, vocab_size), dtype=torch.float32)
        one = new(1, dtype=torch.float32) + 1
        sampling = Sampling(one, one.int(), one, one - 1)
        penalties = Penalties(
            entries=new(1),
            counts=new((1, vocab_size), dtype=torch.int32),
            stops=new((1, vocab_size), dtype=torch.uint8),
            missing=new(1, dtype=torch.int32),
            weights=one.repeat(1, 3),
        )
        accepted = accept_tree(tree, logits, sampling, penalties, width=path_width)
        cache = new((1, 16), dtype=torch.int32)
        KVMover([cache]).move(accepted.path, new((1, tree.width)))
        if isinstance(stage.node_states, TreeRecurrence):
            no_slot = new(1) - 1
            stage.node_states.commit(no_slot, no_slot, None, None)
            stage.node_states.commit(no_slot, no_slot, no_slot, no_slot)


def _head_shard(runner: ModelRunner) -> Shard:
    # A tied LM head is the embedding itself. Models keep either under many names.
    heads = [m for m in runner.model.modules() if isinstance(m, VocabParallelEmbedding)]
    if not heads:
        return Shard.whole(runner.model_config.vocab_size)
    return shard_of(max(heads, key=lambda head: isinstance(head, ParallelLMHead)))


def _lay_out(stage: Stage, tree: Tree) -> None:
    prefix_lens = tree.parents.new_zeros(1)
    if stage.layout is None:
        chain_layout(tree, prefix_lens)
        return
    stage.layout.write(tree, prefix_lens)
    mask = stage.layout.write(tree, prefix_lens).mask  # This erases the first.
    if stage.layout.planner is not None and mask is not None:
        starts = prefix_lens.new_zeros(2, dtype=torch.int32)
        packed = mask.new_zeros(1, dtype=torch.uint8)
        pack_mask(mask, starts, tree.width, packed, starts.clone())
