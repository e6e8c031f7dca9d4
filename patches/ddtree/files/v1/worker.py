"""DDTree in SGLang's first DFlash worker.

The stock worker drafts a block and commits a chain. This one turns the block into a tree, and
after the target's pass makes the accepted path look like a chain, so that stock code commits it.
"""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.distributed import get_tp_group
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.speculative.dflash_info import DDTreeDraftInput, DDTreeVerifyInput
from sglang.srt.speculative.dflash_worker import DFlashWorker
from sglang.srt.utils.common import ceil_align

from .layout import chain_layout
from .logprobs import add_logprobs
from .penalties import PenaltyLedger
from .report import Reporter
from .state import PathMover, checkpoint_node, last_node
from .step import Sampling, accept_tree, draft_tree
from .tiers import Stage

_NO_TOKEN = -1


class DDTreeWorker(DFlashWorker):
    """DFlashWorker calls the public methods below where `verifies_trees` is set."""

    verifies_trees = True

    def __init__(self, server_args: Any, **options: Any) -> None:
        super().__init__(server_args=_as_chain(server_args), **options)
        self.server_args = server_args
        # The tree samples by itself, so stock's warning of a greedy fallback would be false.
        self._warned_sampling_fallback = True
        self.ddtree_report = Reporter(server_args, self.tp_rank)
        self._mover = PathMover(self.model_runner.token_to_kv_pool)
        self._penalties = PenaltyLedger(
            len(self.model_runner.req_to_token_pool.req_to_token),
            self.model_runner.model_config.vocab_size,
            self.device,
        )

    def forward_batch_generation(self, batch: Any, **options: Any) -> Any:
        if batch.forward_mode.is_extend():
            self._penalties.admit(batch.reqs)
            return super().forward_batch_generation(batch, **options)
        # These still describe the prefill, and the backend would act on them.
        batch.mamba_track_indices = batch.mamba_track_mask = batch.mamba_track_seqlens = None
        self._stage = self._stage_for(batch)
        with self._installed(batch):
            return super().forward_batch_generation(batch, **options)

    def draft_tree(
        self, batch: Any, draft_hidden: torch.Tensor, lm_head: Any, root_tokens: torch.Tensor
    ) -> DDTreeDraftInput:
        """The best tree within this step's budget. `draft_hidden` is [batch, block - 1, hidden]."""
        tier, tree_layout = self._stage.tier, self._stage.layout
        topk_cap = tier.topk_cap(self.server_args.speculative_ddtree_topk_cap)
        tree = draft_tree(draft_hidden, lm_head, root_tokens, tier.budget, topk_cap, get_tp_group())
        if tree_layout is None:
            layout = chain_layout(tree, batch.seq_lens)
        else:
            # Not `batch.seq_lens_sum`, which 0.5.13 leaves unset until the forward pass.
            layout = tree_layout.write(tree, batch.seq_lens, sum(req.seqlen for req in batch.reqs))
        self._tree = tree
        return DDTreeDraftInput(
            token_ids=tree.token_ids,
            parents=tree.parents,
            depths=tree.depths,
            positions=layout.positions,
            custom_mask=layout.mask,
            next_token=layout.next_token,
            next_sibling=layout.next_sibling,
        )

    def accept_path(self, batch: Any, verify_input: DDTreeVerifyInput, output: Any) -> None:
        """Walk the tree, and put the accepted path first in tokens, KV and hidden states."""
        tree, info = self._tree, batch.sampling_info
        self._sampling = Sampling.of(info, verify_input.positions)
        self._accepted = accepted = accept_tree(
            tree,
            output.next_token_logits,
            self._sampling,
            self._penalties.rows(batch.req_pool_indices),
            info.logit_bias,
            get_tp_group(),
        )
        self.ddtree_report.record(tree, accepted, self._stage.tier)

        requests, length = accepted.path.shape
        self._mover.move(accepted.path, batch.out_cache_loc)
        hidden = output.hidden_states
        hidden.view(requests, tree.width, -1)[:, :length] = hidden[accepted.rows]
        # The stock walk then matches each token of the path, and stops at the first _NO_TOKEN.
        rest = (0, tree.width - length)
        inputs = accepted.inputs.masked_fill(accepted.path < 0, _NO_TOKEN)
        verify_input.draft_token = F.pad(inputs, rest, value=_NO_TOKEN).view(-1)
        verify_input.target_tokens = F.pad(accepted.tokens, rest)

    def commit_path(self, batch: Any, output: Any, commit_lens: torch.Tensor) -> None:
        """Finish a step whose tokens are on the requests; a stop may have cut a path short."""
        if self._stage.mamba_cache is not None:
            self._commit_recurrent_state(batch, commit_lens)
        if batch.return_logprob:
            counts = commit_lens.tolist()
            logits = output.next_token_logits
            add_logprobs(batch.reqs, counts, logits, self._accepted, self._sampling)

    def _commit_recurrent_state(self, batch: Any, commit_lens: torch.Tensor) -> None:
        path, slots, nodes = self._accepted.path, None, None
        if self.server_args.enable_mamba_extra_buffer():
            slots = torch.stack(
                [req.mamba_ping_pong_track_buffer[req.mamba_next_track_idx] for req in batch.reqs]
            )
            interval = self.server_args.mamba_track_interval
            nodes = checkpoint_node(path, commit_lens, batch.seq_lens - commit_lens, interval)
        self._stage.attn_backend.update_mamba_state_after_mtp_verify(
            last_node(path, commit_lens), slots, nodes, self.model_runner.model
        )

    def _stage_for(self, batch: Any) -> Stage:
        """The schedule's tier for this batch, or a narrower one while KV slots are short."""
        requests = batch.batch_size()
        allocator = batch.token_to_kv_pool_allocator
        # The scheduler reserves for the narrowest tier, and the drafter's block is part of that.
        *wider, narrowest = self.model_runner.ddtree_stages
        for stage in wider:
            if requests <= stage.tier.max_batch:
                slots = requests * ceil_align(stage.tier.width, self.page_size)
                evict_from_tree_cache(batch.tree_cache, slots)
                if allocator.available_size() >= slots:
                    return stage
        return narrowest

    def _installed(self, batch: Any) -> AbstractContextManager[None]:
        # Under a graph, the recurrent backend takes a prefix of one token for a padding row.
        looks_like_padding = self._stage.mamba_cache is not None and any(
            req.kv_committed_len == 1 for req in batch.reqs
        )
        return self._stage.installed(self.model_runner, graphs=not looks_like_padding)


def _as_chain(server_args: Any) -> Any:
    """The arguments of the drafter, whose block the budget must not widen."""
    chain = copy.copy(server_args)
    chain.speculative_algorithm = "DFLASH"
    chain.speculative_num_draft_tokens = server_args.speculative_dflash_block_size
    vars(chain).pop("max_speculative_num_draft_tokens", None)  # A cached property.
    return chain
