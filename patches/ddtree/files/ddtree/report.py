"""DDTree's counters in SGLang's log, its Prometheus metrics and /server_info."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any

from .metrics import TreeMetrics
from .schedule import Tier

logger = logging.getLogger(__name__)

_GAUGES = {
    "budget": "Tree budget of the latest step; 0 for the plain chain.",
    "nodes": "Mean nodes in a verified tree.",
    "accepted_depth": "Mean draft tokens accepted in a step.",
    "off_chain_share": "Share of steps that accepted a token which the chain did not hold.",
}


class Reporter:
    """Counts on the device and reports without waiting for it, except when asked for totals."""

    def __init__(self, config: Any, tp_rank: int) -> None:
        self._metrics = TreeMetrics()
        self._steps_by_budget: Counter[int] = Counter()
        self._reports = tp_rank == 0
        self._interval = max(1, config.decode_log_interval)
        self._batches = 0
        self._reported: Any = None
        self._gauges = _gauges(config) if self._reports and config.enable_metrics else {}

    def record(self, tree: Any, accepted: Any, tier: Tier) -> None:
        """Count one verify step of a batch."""
        budget = 0 if tier.chain else tier.budget
        self._metrics.record(tree, accepted)
        self._steps_by_budget[budget] += len(accepted.lengths)
        self._batches += 1
        if self._reports and self._batches % self._interval == 0:
            self._report(budget)

    def as_dict(self) -> dict[str, Any]:
        """Totals since the server started. A step is one request in one verify pass."""
        totals = self._metrics.read()
        return {
            "steps": totals.steps,
            "nodes": totals.nodes,
            "accepted_depth": totals.accepted_depth,
            "accepted_tokens": totals.accepted_depth + totals.steps,
            "off_chain_steps": totals.off_chain_steps,
            "steps_by_budget": {str(budget): n for budget, n in self._steps_by_budget.items()},
        }

    def _report(self, budget: int) -> None:
        totals = self._metrics.poll()
        recent = totals if self._reported is None else totals - self._reported
        self._reported = totals
        if not recent.steps:
            return
        values = {
            "budget": budget,
            "nodes": recent.mean_nodes,
            "accepted_depth": recent.mean_accepted_depth,
            "off_chain_share": recent.off_chain_share,
        }
        logger.info(
            "DDTree budget: %(budget)d, nodes: %(nodes).1f, accepted depth: %(accepted_depth).2f, "
            "off-chain share: %(off_chain_share).2f",
            values,
        )
        for name, gauge in self._gauges.items():
            gauge.set(values[name])


def _gauges(config: Any) -> dict[str, Any]:
    # Not at the top: the client reads PROMETHEUS_MULTIPROC_DIR on import, and SGLang sets it late.
    from prometheus_client import Gauge

    return {
        name: Gauge(
            f"sglang:ddtree_{name}", text, ["model_name"], multiprocess_mode="mostrecent"
        ).labels(config.served_model_name)
        for name, text in _GAUGES.items()
    }
