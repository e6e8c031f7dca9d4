"""DDTree in SGLang's DFlash worker, with or without overlap scheduling.

The stock worker drafts a block and commits a chain. This one has the target verify a
tree in the block's place. It then rearranges the accepted path to look like a block,
so that the stock code commits it.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.speculative.dflash_info import DDTreeDraftInput, DDTreeVerifyInput
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify

from .chooser import TierChooser
from .compat.acceptor import Acceptor, grammar_barrier
from .compat.draft_head import DraftHead
from .compat.drafter_classes import selector_of
from .compat.runtime import logging_args, served_model_name, spec_args, speculating
from .compat.verify_plan import plan_kv
from .drafter_config import logit_scale
from .grammar import next_token_masks
from .graph_logits import GraphLogits, PairLogits
from .layout import Layout, chain_layout
from .pools import path_mover
from .report import Reporter
from .schedule import Tier, schedule_of
from .stages import build_stages, installed
from .step import draft_tree
from .tiers import request_pool
from .traces import is_traced
from .warm_up import compile_kernels

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.utils import GenerationBatchResult
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.speculative.dflash_info import DFlashVerifyInput

    from .lm_head import LMHead
    from .state import PathMover


class DDTreeWorker(DFlashWorkerV2):
    """DFlashWorkerV2 calls the two `_ddtree_` methods below in a decode step.

    Not so in the chain tier, which runs DFlash's own step for a batch that it serves
    exactly. `verifies_trees` says which kind the current step is.
    """

    verifies_trees = True
    model_runner: ModelRunner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The budget must not widen the draft block.
        with speculating(spec_args().speculative_dflash_block_size):
            super().__init__(*args, **kwargs)
        self._topk_cap = spec_args().speculative_ddtree_topk_cap
        self._tree_group = get_tp_group()
        self._mover: PathMover | None = None
        self._graph_logits: GraphLogits | None = None
        self._pair_logits: PairLogits | None = None
        self._chooser = TierChooser(
            schedule_of(spec_args()), self.device, self._tree_group
        )
        # For each step whose result is still out, its tier if it was DFlash's own.
        self._stock_tiers: deque[Tier | None] = deque()
        assert self.draft_model is not None
        self._logit_scale = logit_scale(self.draft_model.config)
        self._selector = selector_of(self.draft_model)
        self.ddtree_report = Reporter(
            spec_args(),
            logging_args(),
            served_model_name(),
            self._tree_group.rank_in_group,
            self._chooser.gain,
        )

    def init_attention_backends(self) -> None:
        with speculating(self.block_size):
            super().init_attention_backends()

    def init_cuda_graphs(self) -> None:
        build_stages(self.model_runner)
        self.acceptor = Acceptor(self.model_runner, self._tree_group)
        widest = self.model_runner.ddtree_stages[0].tier.width
        self._node_indices = torch.arange(widest, device=self.device)
        with speculating(self.block_size):
            super().init_cuda_graphs()
        compile_kernels(
            self.model_runner,
            spec_args(),
            self._tree_group,
            self._logit_scale,
            self._selector,
            self.block_size,
        )

    @property
    def spec_v2_attn_backends(self) -> tuple[AttentionBackend, ...]:
        """The scheduler keeps lengths on the host if any of these needs them."""
        tiers = (stage.attn_backend for stage in self.model_runner.ddtree_stages)
        return (*super().spec_v2_attn_backends, *tiers)

    def forward_batch_generation(
        self, batch: ScheduleBatch, *args: Any, **kwargs: Any
    ) -> GenerationBatchResult:
        if not batch.forward_mode.is_decode():
            self.acceptor.admit(batch)
            self._chooser.interrupted()
            self.verifies_trees = True
            return super().forward_batch_generation(batch, *args, **kwargs)
        lengths, traced = [req.seqlen for req in batch.reqs], is_traced(batch)
        tier = self._chooser.choose(lengths, wants_tree=traced)
        self._stage = next(s for s in self.model_runner.ddtree_stages if s.tier == tier)
        whole_block = self._stage.layout is None
        self.verifies_trees = traced or not (
            whole_block and self.acceptor.stock_is_exact(batch)
        )
        self._drafted = False
        self._barrier = grammar_barrier(self.target_worker, kwargs)
        self._first_masks = None
        # A barrier means that the grammars lag a step. The drafter never waits for it.
        if self.verifies_trees and batch.has_grammar and self._barrier is None:
            self._first_masks = next_token_masks(
                batch.reqs, batch.sampling_info.vocab_size, batch.seq_lens.device
            )
        with installed(self._stage, self.model_runner):
            result = super().forward_batch_generation(batch, *args, **kwargs)
        accepted = self._accepted if self.verifies_trees else None
        self._chooser.launched(tier, batch.batch_size(), accepted)
        self._stock_tiers.append(None if self.verifies_trees else tier)
        return result

    def on_verify_complete_cpu(
        self, num_correct_drafts_per_req: list[int], batch_size: int = 0
    ) -> None:
        """The scheduler calls this for each decode step, once it has the result."""
        super().on_verify_complete_cpu(num_correct_drafts_per_req, batch_size)
        requests = len(num_correct_drafts_per_req)
        tokens = requests + sum(num_correct_drafts_per_req)
        self._chooser.finished(tokens)
        if self._stock_tiers and (tier := self._stock_tiers.popleft()):
            self.ddtree_report.record_stock_step(tier, requests, tokens)

    def _greedy_sample_from_vocab_parallel_head(
        self,
        *,
        hidden_states: torch.Tensor,
        lm_head: LMHead,
        chunk_size: int = 256,
    ) -> torch.Tensor:
        """Draft the trees. The chain that the caller gets is only a placeholder."""
        if not self.verifies_trees:
            return super()._greedy_sample_from_vocab_parallel_head(
                hidden_states=hidden_states, lm_head=lm_head, chunk_size=chunk_size
            )
        hidden = hidden_states.view(-1, self.block_size - 1, hidden_states.shape[-1])
        self._draft_trees(hidden, lm_head)
        return self._block(len(hidden))[:, 1:]

    def _block(self, requests: int) -> torch.Tensor:
        """The drafter's input: each request's root, then mask tokens."""
        assert self._draft_block_ids_buf is not None
        return self._draft_block_ids_buf[:requests]

    def _draft_trees(
        self, hidden: torch.Tensor, lm_head: LMHead, logits: torch.Tensor | None = None
    ) -> None:
        tier = self._stage.tier
        self._tree = draft_tree(
            hidden,
            lm_head,
            self._block(len(hidden))[:, 0],
            tier.budget,
            tier.topk_cap(self._topk_cap),
            self._tree_group,
            self._first_masks,
            scale=self._logit_scale,
            selector=self._selector,
            logits=logits,
        )
        self._drafted = True

    def _draft_trees_after_graph(
        self, requests: int, drafted: LogitsProcessorOutput
    ) -> None:
        """The LM head ran inside the drafter's graph."""
        if self._graph_logits is not None:
            tier = self._stage.tier
            self._tree = self._graph_logits.tree(
                self._block(requests)[:, 0],
                tier.budget,
                tier.topk_cap(self._topk_cap),
                self._tree_group,
                self._first_masks,
                self._logit_scale,
            )
            return
        assert self.draft_model is not None and drafted.hidden_states is not None
        hidden = drafted.hidden_states.view(requests, self.block_size, -1)[:, 1:]
        logits = self._pair_logits.of_batch(requests) if self._pair_logits else None
        self._draft_trees(hidden.contiguous(), self.draft_model.lm_head, logits)
        # The graph drew a chain as well. The stock code must not accept by its odds.
        self._selector_sample = None

    def _propose_selector_block(
        self,
        *,
        draft_logits_output: LogitsProcessorOutput,
        bs: int,
        lm_head: LMHead,
        **options: Any,
    ) -> torch.Tensor:
        """DFlash calls this in place of the method above for a DFlash2 drafter."""
        if not self.verifies_trees:
            return super()._propose_selector_block(
                draft_logits_output=draft_logits_output,
                bs=bs,
                lm_head=lm_head,
                **options,
            )
        assert draft_logits_output.hidden_states is not None
        hidden = draft_logits_output.hidden_states.view(bs, self.block_size, -1)
        return self._greedy_sample_from_vocab_parallel_head(
            hidden_states=hidden[:, 1:].flatten(0, 1), lm_head=lm_head
        )

    def _build_ddtree_verify_input(
        self,
        batch: ScheduleBatch,
        chain: DFlashVerifyInput,
        drafted: LogitsProcessorOutput,
    ) -> DDTreeVerifyInput:
        """The target's input for this step's trees, in place of the block's `chain`."""
        if not self._drafted:
            self._draft_trees_after_graph(batch.batch_size(), drafted)
        tree, layout = self._tree, self._lay_out(batch)
        self.acceptor.before_verify(batch, tree, self._barrier)
        verify_input = DDTreeVerifyInput.from_draft(
            DDTreeDraftInput(
                token_ids=tree.token_ids,
                parents=tree.parents,
                depths=tree.depths,
                positions=layout.positions,
                custom_mask=layout.mask,
                next_token=layout.next_token,
                next_sibling=layout.next_sibling,
            )
        )
        columns = batch.seq_lens[:, None] + self._node_indices[: tree.width]
        table = request_pool(self.model_runner).req_to_token
        slots = table[batch.req_pool_indices[:, None], columns]
        verify_input.cache_slots = slots.long().view(-1)
        plan_kv(verify_input, chain)
        return verify_input

    def _accept_ddtree_path(
        self,
        batch: ScheduleBatch,
        verify_input: DDTreeVerifyInput,
        output: LogitsProcessorOutput,
        block: torch.Tensor,
    ) -> torch.Tensor:
        """Walk the trees, and return the target's tokens along each accepted path.

        `output`, `block` and the KV cache are left as if that path had been drafted.
        """
        self._accepted = accepted = self.acceptor.accept(
            batch, self._tree, verify_input.positions, output, self.block_size
        )
        self.ddtree_report.record(self._tree, accepted, self._stage.tier)
        if not self._stage.tier.chain:
            # Not sooner: SGLang may allocate the pool only after it captures graphs.
            self._mover = self._mover or path_mover(self.model_runner.token_to_kv_pool)
            self._mover.move(accepted.path, batch.out_cache_loc)

        rows = accepted.rows.view(-1)
        assert output.hidden_states is not None
        output.hidden_states = output.hidden_states[rows]
        if batch.return_logprob:
            self.ddtree_report.traces.record(batch.reqs, accepted)
            assert output.next_token_logits is not None
            output.next_token_logits = output.next_token_logits[rows]
        # The stock code matches each token of the path, then finds one that differs.
        not_bonus = (accepted.bonus == 0).long()[:, None]
        torch.where(accepted.path >= 0, accepted.inputs, not_bonus, out=block)
        return accepted.tokens

    def _update_target_mamba_state_after_verify(
        self, *, batch: ScheduleBatch, commit_lens: torch.Tensor, **lens: torch.Tensor
    ) -> None:
        """Commit the state of the last accepted node. DFlash would go by the count."""
        if not self.verifies_trees:
            super()._update_target_mamba_state_after_verify(
                batch=batch, commit_lens=commit_lens, **lens
            )
            return
        commit_mamba_states_after_verify(
            self.target_worker,
            batch,
            commit_lens,
            self._accepted.rows.int(),
            self._tree.width,
        )

    def _maybe_build_draft_sampler(self) -> Any:
        """DFlash's LM head inside the drafter's graph, told to keep its logits."""
        sampler = super()._maybe_build_draft_sampler()
        requests = request_pool(self.model_runner).size
        if isinstance(sampler, DraftHead):
            self._graph_logits = GraphLogits(sampler, requests)
            return sampler
        if sampler is None or self._selector is None:
            return None  # The head stays outside the graph.
        assert self.draft_model is not None
        head = self.draft_model.lm_head
        if isinstance(head, VocabParallelEmbedding):
            self._pair_logits = PairLogits(head, self.block_size - 1, requests)
        return sampler

    def _can_skip_verify_logits(self, *args: Any, **kwargs: Any) -> bool:
        """DFlash may leave the target's logits sharded; the walk reads whole rows."""
        return not self.verifies_trees and super()._can_skip_verify_logits(
            *args, **kwargs
        )

    def _lay_out(self, batch: ScheduleBatch) -> Layout:
        if self._stage.layout is None:
            return chain_layout(self._tree, batch.seq_lens)
        return self._stage.layout.write(self._tree, batch.seq_lens, batch.seq_lens_cpu)
