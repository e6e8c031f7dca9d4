"""Accept a path, once SGLang's sampling pipeline has adjusted each node's logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative.dflash_utils import is_dflash_sampling_verify_available

from ..step import accept_tree
from .sampling_info import sampling_of

if TYPE_CHECKING:
    import torch

    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.sampling_pipeline import VerifyStep
    from sglang.srt.speculative.dflash_info import DDTreeVerifyInput

    from ..kernels.tree import Tree
    from ..kernels.walk import Accepted
    from ..sampling import Sampling


def grammar_barrier(
    target_worker: TpModelWorker, options: Mapping[str, Any]
) -> Callable[[], object] | None:
    """What advances the grammars over the last step; None if they are current."""
    return target_worker.sampling_barrier


class Acceptor:
    def __init__(self, runner: ModelRunner, tp_group: GroupCoordinator) -> None:
        self._tp_group = tp_group

    def stock_is_exact(self, batch: ScheduleBatch) -> bool:
        """Whether DFlash's own step gives this batch what plain decoding would."""
        facts = batch.sampling_info.facts
        if facts.all_greedy:
            return True
        return not facts.seeded and is_dflash_sampling_verify_available()

    def admit(self, batch: ScheduleBatch) -> None:
        """Nothing to note at prefill: the pipeline keeps each request's history."""

    def before_verify(
        self, batch: ScheduleBatch, tree: Tree, barrier: Callable[[], object] | None
    ) -> None:
        """Nothing to do: the pipeline calls the barrier, and `bind` does the rest."""

    def bind(
        self, step: VerifyStep, tree: DDTreeVerifyInput
    ) -> tuple[VerifyStep, HostVerifyTree | None]:
        """`step` with the tree's rows, and the tree on the host if a stage needs it."""
        tokens = tree.draft_token.view(-1, tree.draft_token_num)
        rows = VerifyRows(
            draft_tokens=tokens,
            positions=tree.positions,
            next_child=tree.retrieve_next_token,
            next_sibling=tree.retrieve_next_sibling,
            custom_mask=tree.custom_mask,
            full_mask=tree.custom_mask is not None,
        )
        step = msgspec.structs.replace(step, rows=rows)
        if not step.needs_host_tree:
            return step, None
        if rows.next_child is None or rows.next_sibling is None:
            return step, HostVerifyTree.from_block(tokens)
        return step, HostVerifyTree.from_device(
            rows.next_child, rows.next_sibling, tokens
        )

    def accept(
        self,
        batch: ScheduleBatch,
        tree: Tree,
        positions: torch.Tensor,
        output: LogitsProcessorOutput,
        width: int | None = None,
    ) -> Accepted:
        """The accepted paths, padded to `width`."""
        return accept_tree(
            tree,
            output.gather_vocab_shard(),
            _sampling(batch, positions),
            tp_group=self._tp_group,
            width=width,
        )


def _sampling(batch: ScheduleBatch, positions: torch.Tensor) -> Sampling | None:
    sampling = sampling_of(batch.sampling_info, positions)
    if sampling is None or sampling.seeds is None:
        return sampling
    if get_exec().deterministic.enable_deterministic_inference:
        return sampling  # It seeds every request.
    seeded = [req.sampling_params.sampling_seed is not None for req in batch.reqs]
    return dataclasses.replace(sampling, seeded=seeded)
