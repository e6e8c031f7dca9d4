"""Accept a path, once SGLang's sampling pipeline has adjusted each node's logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative.dflash_utils import is_dflash_sampling_verify_available

from ..step import accept_tree
from .sampling_info import sampling_of

if TYPE_CHECKING:
    import torch

    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.sampling_pipeline import VerifyStep

    from ..decode_step import DecodeStep
    from ..kernels.walk import Accepted
    from ..sampling import Sampling

PENALTY_BYTES = 0  # The pipeline's tables are DFlash's too.


class Rules(NamedTuple):
    verify: VerifyStep
    host_tree: HostVerifyTree | None  # If a stage of the pipeline needs it.


def grammar_barrier(
    target_worker: TpModelWorker, options: Mapping[str, Any]
) -> Callable[[], object] | None:
    """What advances the grammars over the last step; None if they are current."""
    return target_worker.sampling_barrier


class Acceptor:
    def __init__(self, runner: ModelRunner, tp_group: GroupCoordinator) -> None:
        self._runner, self._tp_group = runner, tp_group

    def stock_is_exact(self, batch: ScheduleBatch) -> bool:
        """Whether DFlash's own step gives this batch what plain decoding would."""
        facts = batch.sampling_info.facts
        if facts.all_greedy:
            return True
        return not facts.seeded and is_dflash_sampling_verify_available()

    def admit(self, batch: ScheduleBatch) -> None:
        """Nothing to note at prefill: the pipeline keeps each request's history."""

    def bind(self, step: DecodeStep) -> Rules:
        """Before the target runs: tell the pipeline which rows it will get."""
        tokens, layout = step.tree.token_ids, step.layout
        rows = VerifyRows(
            draft_tokens=tokens,
            positions=layout.positions,
            next_child=layout.next_token,
            next_sibling=layout.next_sibling,
            custom_mask=layout.mask,
            full_mask=layout.mask is not None,
        )
        verify = self._runner.sampling_pipeline.bind_verify(step.batch, rows)
        if not verify.needs_host_tree:
            return Rules(verify, None)
        if layout.next_token is None or layout.next_sibling is None:
            return Rules(verify, HostVerifyTree.from_block(tokens))
        links = layout.next_token, layout.next_sibling
        return Rules(verify, HostVerifyTree.from_device(*links, tokens))

    def accept(self, step: DecodeStep, width: int) -> Accepted:
        """The accepted paths, padded to `width`. The logits are edited in place."""
        logits, _ = step.rules.verify.adjust(
            step.output, host_tree=step.rules.host_tree, barrier=step.grammar_barrier
        )
        sampling = _sampling(step.batch, step.layout.positions)
        return accept_tree(
            step.tree, logits, sampling, tp_group=self._tp_group, width=width
        )


def _sampling(batch: ScheduleBatch, positions: torch.Tensor) -> Sampling | None:
    sampling = sampling_of(batch.sampling_info, positions)
    if sampling is None or sampling.seeds is None:
        return sampling
    if get_exec().deterministic.enable_deterministic_inference:
        return sampling  # It seeds every request.
    seeded = [req.sampling_params.sampling_seed is not None for req in batch.reqs]
    return dataclasses.replace(sampling, seeded=seeded)
