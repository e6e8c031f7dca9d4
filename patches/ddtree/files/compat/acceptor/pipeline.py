"""Accept a path, once SGLang's sampling pipeline has adjusted each node's logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from sglang.srt.sampling.verify_rows import VerifyRows

from ..step import accept_tree
from .sampling_info import sampling_of

if TYPE_CHECKING:
    import torch

    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.sampling_pipeline import VerifyStep
    from sglang.srt.speculative.dflash_info import DDTreeVerifyInput

    from ..kernels.tree import Tree
    from ..kernels.walk import Accepted


class Acceptor:
    def __init__(self, runner: ModelRunner, tp_group: GroupCoordinator) -> None:
        self._tp_group = tp_group

    def admit(self, batch: ScheduleBatch) -> None:
        """Nothing to note at prefill: the pipeline keeps each request's history."""

    def bind(self, step: VerifyStep, tree: DDTreeVerifyInput) -> VerifyStep:
        """`step` with the tree's rows in place of the block's."""
        tokens = tree.draft_token.view(-1, tree.draft_token_num)
        rows = VerifyRows(
            draft_tokens=tokens,
            positions=tree.positions,
            next_child=tree.retrieve_next_token,
            next_sibling=tree.retrieve_next_sibling,
            custom_mask=tree.custom_mask,
            full_mask=tree.custom_mask is not None,
        )
        return msgspec.structs.replace(step, rows=rows)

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
            sampling_of(batch.sampling_info, positions),
            tp_group=self._tp_group,
            width=width,
        )
