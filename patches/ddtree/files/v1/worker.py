"""DDTree in SGLang's first DFlash worker.

The stock worker drafts a block and commits a chain. This one turns the block into a
tree. After the target's forward pass it rearranges the accepted path to look like a
chain, so that the stock code commits it.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F

from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.speculative.dflash_info import DDTreeDraftInput, DDTreeVerifyInput
from sglang.srt.speculative.dflash_worker import DFlashWorker
from sglang.srt.utils.common import ceil_align

from .chooser import TierChooser
from .compat.acceptor import Acceptor
from .compat.sampling_info import sampling_of
from .drafter_config import logit_scale
from .grammar import next_token_masks
from .layout import chain_layout
from .logprobs import add_logprobs
from .memory import spec_args
from .pools import path_mover
from .report import Reporter
from .schedule import Tier, schedule_of
from .stages import installed
from .state import checkpoint_node, last_node
from .step import draft_tree
from .traces import is_traced
from .warm_up import compile_kernels

if TYPE_CHECKING:
    from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
        HybridLinearAttnBackend,
    )
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.utils import GenerationBatchResult
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs

    from .compat.names import Req
    from .tiers import Stage

_NO_TOKEN = -1


class DDTreeWorker(DFlashWorker):
    """DFlashWorker calls `draft_tree`, `accept_path` and `commit_path` in a step.

    Not so in the chain tier, which runs DFlash's own step for a batch that it serves
    exactly. `verifies_trees` says which kind the current step is.
    """

    verifies_trees = True
    model_runner: ModelRunner

    def __init__(self, server_args: ServerArgs, **options: Any) -> None:
        super().__init__(server_args=_as_dflash(server_args), **options)
        self.server_args = server_args
        # The tree's own sampler serves every request, so nothing falls back to greedy.
        self._warned_sampling_fallback = True
        self._args = spec_args(server_args)
        self._mover = path_mover(self.model_runner.token_to_kv_pool)
        self._acceptor = Acceptor(self.model_runner, get_tp_group())
        self._chooser = TierChooser(
            schedule_of(self._args), str(self.device), get_tp_group()
        )
        self._logit_scale = logit_scale(self.draft_model.config)
        compile_kernels(
            self.model_runner, self._args, get_tp_group(), self._logit_scale
        )
        self.ddtree_report = Reporter(
            self._args,
            server_args,
            str(server_args.served_model_name),
            self.tp_rank,
            self._chooser.gain,
        )

    def forward_batch_generation(  # type: ignore[override]  # Never a ModelWorkerBatch.
        self, batch: ScheduleBatch, **options: Any
    ) -> GenerationBatchResult:
        if batch.forward_mode.is_extend():
            self._acceptor.admit(batch)
            self._chooser.interrupted()
            self.verifies_trees = True
            return super().forward_batch_generation(batch, **options)
        # These still describe the prefill, and the backend would act on them.
        batch.mamba_track_indices = None  # type: ignore[assignment]
        batch.mamba_track_mask = None  # type: ignore[assignment]
        batch.mamba_track_seqlens = None  # type: ignore[assignment]
        lengths, traced = [req.seqlen for req in batch.reqs], is_traced(batch)
        self._stage = self._stage_for(
            batch, self._chooser.choose(lengths, wants_tree=traced)
        )
        tier = self._stage.tier
        whole_block = tier.chain and tier.width == self.block_size
        self.verifies_trees = traced or not (
            whole_block and self._acceptor.stock_is_exact(batch)
        )
        # Under a graph, the recurrent backend takes a one-token prefix for padding.
        looks_like_padding = self._stage.node_states is not None and any(
            req.kv_committed_len == 1 for req in batch.reqs
        )
        with installed(self._stage, self.model_runner, graphs=not looks_like_padding):
            result = super().forward_batch_generation(batch, **options)

        tokens = sum(req.seqlen for req in batch.reqs) - sum(lengths)
        accepted = self._accepted if self.verifies_trees else None
        self._chooser.launched(tier, len(lengths), accepted)
        self._chooser.finished(tokens)
        if accepted is None:
            self.ddtree_report.record_stock_step(tier, len(lengths), tokens)
        return result

    def draft_tree(
        self,
        batch: ScheduleBatch,
        draft_hidden: torch.Tensor,
        lm_head: VocabParallelEmbedding,
        root_tokens: torch.Tensor,
    ) -> DDTreeDraftInput:
        """The best trees for `draft_hidden` [batch, block - 1, hidden size]."""
        tier, tree_layout = self._stage.tier, self._stage.layout
        topk_cap = tier.topk_cap(self._args.speculative_ddtree_topk_cap)
        first_masks = None
        if batch.has_grammar:
            vocab_size = batch.sampling_info.vocab_size
            first_masks = next_token_masks(batch.reqs, vocab_size, draft_hidden.device)
        self._tree = tree = draft_tree(
            draft_hidden,
            lm_head,
            root_tokens,
            tier.budget,
            topk_cap,
            get_tp_group(),
            first_masks,
            scale=self._logit_scale,
        )
        self._acceptor.before_verify(batch, tree)
        if tree_layout is None:
            layout = chain_layout(tree, batch.seq_lens)
        else:
            layout = tree_layout.write(tree, batch.seq_lens)
        self._positions = layout.positions
        return DDTreeDraftInput(
            token_ids=tree.token_ids,
            parents=tree.parents,
            depths=tree.depths,
            positions=layout.positions,
            custom_mask=layout.mask,
            next_token=layout.next_token,
            next_sibling=layout.next_sibling,
        )

    def accept_path(
        self,
        batch: ScheduleBatch,
        verify_input: DDTreeVerifyInput,
        output: LogitsProcessorOutput,
    ) -> None:
        """Walk the trees, and put each path first in tokens, KV and hidden states."""
        tree = self._tree
        accepted = self._acceptor.accept(batch, tree, self._positions, output)
        self._accepted = accepted
        self.ddtree_report.record(tree, accepted, self._stage.tier)
        if batch.return_logprob:
            self.ddtree_report.traces.record(batch.reqs, accepted)

        requests, length = accepted.path.shape
        self._mover.move(accepted.path, batch.out_cache_loc)
        hidden = output.hidden_states
        assert hidden is not None
        hidden.view(requests, tree.width, -1)[:, :length] = hidden[accepted.rows]
        # The stock code then matches each token of the path, and stops at _NO_TOKEN.
        rest = (0, tree.width - length)
        inputs = accepted.inputs.masked_fill(accepted.path < 0, _NO_TOKEN)
        verify_input.draft_token = F.pad(inputs, rest, value=_NO_TOKEN).view(-1)
        verify_input.target_tokens = F.pad(accepted.tokens, rest)

    def commit_path(
        self,
        batch: ScheduleBatch,
        output: LogitsProcessorOutput,
        commit_lens: torch.Tensor,
    ) -> None:
        """Finish the step. A stop may have cut a path short, to `commit_lens`."""
        if self._stage.node_states is not None:
            self._commit_recurrent_state(batch, self._accepted.path, commit_lens)
        if batch.return_logprob:
            assert output.next_token_logits is not None
            add_logprobs(
                batch.reqs,
                commit_lens.tolist(),
                output.next_token_logits,
                self._accepted,
                sampling_of(batch.sampling_info, self._positions),
            )

    def _update_target_mamba_state_after_verify(
        self, *, batch: ScheduleBatch, commit_lens: torch.Tensor, **_: torch.Tensor
    ) -> None:
        """After DFlash's own step, which would use the prefill's checkpoint slots."""
        chains = self._block_pos_offsets.expand(len(commit_lens), -1)
        self._commit_recurrent_state(batch, chains, commit_lens)

    def _commit_recurrent_state(
        self, batch: ScheduleBatch, path: torch.Tensor, commit_lens: torch.Tensor
    ) -> None:
        slots, nodes = None, None
        if self.server_args.enable_mamba_extra_buffer():
            slots = torch.stack([_checkpoint_slot(req) for req in batch.reqs])
            prefix_lens = batch.seq_lens - commit_lens
            interval = self.server_args.mamba_track_interval
            nodes = checkpoint_node(path, commit_lens, prefix_lens, interval)
        backend = cast("HybridLinearAttnBackend", self._stage.attn_backend)
        backend.update_mamba_state_after_mtp_verify(
            last_node(path, commit_lens), slots, nodes, self.model_runner.model
        )

    def _stage_for(self, batch: ScheduleBatch, tier: Tier) -> Stage:
        """The stage of `tier`, or a narrower one if KV is short."""
        requests = batch.batch_size()
        allocator = batch.token_to_kv_pool_allocator
        # The scheduler reserves slots for the narrowest tier and the drafter's block.
        *wider, narrowest = self.model_runner.ddtree_stages
        for stage in wider:
            if not tier.chain and stage.tier.budget <= tier.budget:
                slots = requests * ceil_align(stage.tier.width, allocator.page_size)
                evict_from_tree_cache(batch.tree_cache, slots)
                if allocator.available_size() >= slots:
                    return stage
        return narrowest


def _checkpoint_slot(req: Req) -> torch.Tensor:
    """Where the radix cache expects this request's next recurrent state."""
    assert req.mamba_ping_pong_track_buffer is not None
    return req.mamba_ping_pong_track_buffer[req.mamba_next_track_idx]


def _as_dflash(server_args: ServerArgs) -> ServerArgs:
    """The drafter's arguments. The budget must not widen its block."""
    dflash = copy.copy(server_args)
    dflash.speculative_algorithm = "DFLASH"
    dflash.speculative_num_draft_tokens = server_args.speculative_dflash_block_size
    vars(dflash).pop("max_speculative_num_draft_tokens", None)  # A cached property.
    return dflash
