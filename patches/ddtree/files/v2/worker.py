"""DDTree in SGLang's second DFlash worker, with or without overlap scheduling.

The stock worker drafts a block and commits a chain. This one has the target verify a tree in the
block's place, then lays the accepted path out as a block, so that stock code commits it.
"""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.speculative import spec_utils
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2

from .info import DDTreeDraftInput, DDTreeVerifyInput
from .layout import Layout, chain_layout
from .report import Reporter
from .runtime import report_config, spec_config, speculating
from .sampler import TreeSampler
from .stages import build_stages
from .state import PathMover
from .step import draft_tree
from .tiers import Stage


class DDTreeWorker(DFlashWorkerV2):
    """DFlashWorkerV2 calls the two `ddtree` methods below where `verifies_trees` is set."""

    verifies_trees = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The budget must not widen the draft block: the drafter is built as DFLASH builds it.
        with speculating(spec_config().speculative_dflash_block_size):
            super().__init__(*args, **kwargs)
        self._topk_cap = spec_config().speculative_ddtree_topk_cap
        self._tree_group = get_tp_group()
        self._mover: PathMover | None = None
        self.ddtree_report = Reporter(report_config(), self._tree_group.rank_in_group)

    def init_attention_backends(self) -> None:
        with speculating(self.block_size):
            super().init_attention_backends()

    def init_cuda_graphs(self) -> None:
        build_stages(self.model_runner)
        self._sampler = TreeSampler(self.model_runner, self._tree_group, self.block_size)
        self._node_indices = torch.arange(self._stage_for(1).tier.width, device=self.device)
        with speculating(self.block_size):
            super().init_cuda_graphs()

    def forward_batch_generation(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not batch.forward_mode.is_decode():
            self._sampler.admit(batch)
            return super().forward_batch_generation(batch, *args, **kwargs)
        self._stage = self._stage_for(batch.batch_size())
        with self._stage.installed(self.model_runner):
            return super().forward_batch_generation(batch, *args, **kwargs)

    def _build_ddtree_verify_input(self, batch: Any, chain: Any) -> DDTreeVerifyInput:
        """The target's input for this step's trees, in place of the block's `chain`."""
        tree, layout = self._tree, self._lay_out(batch)
        draft = DDTreeDraftInput(
            tree.token_ids, tree.parents, tree.depths, layout.positions.view_as(tree.depths)
        )
        columns = batch.seq_lens[:, None] + self._node_indices[: tree.width]
        table = self.model_runner.req_to_token_pool.req_to_token
        verify_input = DDTreeVerifyInput.of(
            draft,
            custom_mask=layout.mask,
            retrieve_next_token=layout.next_token,
            retrieve_next_sibling=layout.next_sibling,
            cache_slots=table[batch.req_pool_indices[:, None], columns].long(),
        )
        verify_input.widen_plan(chain)
        return verify_input

    def _accept_ddtree_path(
        self, batch: Any, verify_input: DDTreeVerifyInput, output: Any, block: torch.Tensor
    ) -> None:
        """Walk the trees, and rewrite `output`, `block` and the KV as if the path were drafted."""
        accepted = self._sampler.accept(batch, self._tree, verify_input, output)
        self.accepted_path = accepted
        self.ddtree_report.record(self._tree, accepted, self._stage.tier)
        if not self._stage.tier.chain:
            # Not sooner: SGLang may back the pool with memory only after graphs are captured.
            self._mover = self._mover or PathMover(self.model_runner.token_to_kv_pool)
            self._mover.move(accepted.path, batch.out_cache_loc)

        rows = accepted.rows.view(-1)
        output.hidden_states = output.hidden_states[rows]
        if batch.return_logprob:
            output.next_token_logits = output.next_token_logits[rows]
        # The stock walk matches each token of the path, then meets one that is not the bonus.
        not_bonus = (accepted.bonus == 0).long()[:, None]
        torch.where(accepted.path >= 0, accepted.inputs, not_bonus, out=block)

    def _greedy_sample_from_vocab_parallel_head(
        self, *, hidden_states: torch.Tensor, lm_head: Any
    ) -> torch.Tensor:
        """Draft the trees. The chain that the caller gets is a placeholder, never verified."""
        hidden = hidden_states.view(-1, self.block_size - 1, hidden_states.shape[-1])
        block, tier = self._draft_block_ids_buf[: len(hidden)], self._stage.tier
        topk_cap = tier.topk_cap(self._topk_cap)
        self._tree = draft_tree(
            hidden, lm_head, block[:, 0], tier.budget, topk_cap, self._tree_group
        )
        return block[:, 1:]

    def _update_target_mamba_state_after_verify(self, *, batch: Any, **_: Any) -> None:
        """Commit the state of the last accepted node, where DFlash goes by the count."""
        accepted = self.accepted_path
        spec_utils.commit_mamba_states_after_verify(
            self.target_worker, batch, accepted.lengths, accepted.rows.int(), self._tree.width
        )

    def _maybe_build_draft_sampler(self) -> None:
        """DFlash folds an argmax into the drafter's graph, and a tree needs the distribution."""

    def _defer_target_verify_gather(self) -> None:
        """DFlash may leave the target's logits split over ranks, and the walk reads them whole."""

    def _stage_for(self, batch_size: int) -> Stage:
        stages: list[Stage] = self.model_runner.ddtree_stages
        return next(s for s in stages if batch_size <= (s.tier.max_batch or batch_size))

    def _lay_out(self, batch: Any) -> Layout:
        if self._stage.layout is None:
            return chain_layout(self._tree, batch.seq_lens)
        # Under overlap scheduling, the requests do not yet hold the previous step's tokens.
        prefix_sum = sum(req.seqlen + self.block_size for req in batch.reqs)
        layout = self._stage.layout.write(
            self._tree, batch.seq_lens, prefix_sum, batch.seq_lens_cpu
        )
        if not layout.replayable:
            self.model_runner.decode_cuda_graph_runner = None
        return layout
