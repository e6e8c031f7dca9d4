"""Apply each request's settings to the logits of every node, and accept a path.

SGLang's penalizers follow one token a step, so DDTree applies penalties itself.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..penalties import PenaltyLedger
from ..step import accept_tree
from ..tiers import request_pool
from .sampling_info import sampling_of

if TYPE_CHECKING:
    import torch

    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

    from ..kernels.tree import Tree
    from ..kernels.walk import Accepted


class Acceptor:
    def __init__(self, runner: ModelRunner, tp_group: GroupCoordinator) -> None:
        self._tp_group = tp_group
        self._penalties = PenaltyLedger(
            len(request_pool(runner).req_to_token),
            runner.model_config.vocab_size,
            str(runner.device),
        )

    def admit(self, batch: ScheduleBatch) -> None:
        """Take note of the requests of a prefill."""
        self._penalties.admit(batch.reqs)

    def accept(
        self,
        batch: ScheduleBatch,
        tree: Tree,
        positions: torch.Tensor,
        output: LogitsProcessorOutput,
        width: int | None = None,
    ) -> Accepted:
        """The accepted paths, padded to `width`. The logits are edited in place."""
        assert output.next_token_logits is not None
        return accept_tree(
            tree,
            output.next_token_logits,
            sampling_of(batch.sampling_info, positions),
            self._penalties.rows(batch.req_pool_indices),
            batch.sampling_info.logit_bias,
            self._tp_group,
            width,
        )
