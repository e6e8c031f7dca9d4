"""The token that the target chooses at each node, and the path that those choices accept."""

from __future__ import annotations

from typing import Any

from .penalties import PenaltyLedger
from .step import Sampling, accept_tree


class TreeSampler:
    """Applies penalties along each node's own path, then the bias, and walks the tree."""

    def __init__(self, runner: Any, tp_group: Any, block_size: int) -> None:
        self._tp_group, self._block_size = tp_group, block_size
        # From SGLang's sampling pipeline on, the stock worker has adjusted each node's logits.
        self._ledger = None
        if not hasattr(runner, "sampling_pipeline"):
            slots = len(runner.req_to_token_pool.req_to_token)
            self._ledger = PenaltyLedger(slots, runner.model_config.vocab_size, runner.device)

    def admit(self, batch: Any) -> None:
        """Take note of the requests in a prefill."""
        if self._ledger is not None:
            self._ledger.admit(batch.reqs)

    def accept(self, batch: Any, tree: Any, verify_input: Any, output: Any) -> Any:
        """The accepted paths, each as wide as the drafter's block."""
        info = batch.sampling_info
        if self._ledger is None:
            logits, penalties, bias = output.gather_vocab_shard(), None, None
        else:
            penalties = self._ledger.rows(batch.req_pool_indices)
            logits, bias = output.next_token_logits, info.logit_bias
        sampling = Sampling.of(info, verify_input.positions)
        return accept_tree(
            tree, logits, sampling, penalties, bias, self._tp_group, width=self._block_size
        )
