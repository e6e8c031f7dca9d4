"""What a hybrid model's verify steps need of the GPU's memory, by the budget schedule.

Stock sizing would set aside a whole recurrent state for every node of the widest tree,
for every request. So it runs at the width that the pool really allocates, and what the
trees need beyond that comes out of the KV cache's share.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .schedule import BudgetSchedule, schedule_of

if TYPE_CHECKING:
    from sglang.srt.configs.mamba_utils import Mamba2CacheParams

    from .settings import SchedulerArgs, SpecArgs

GIB = 1 << 30


@dataclass(frozen=True)
class StateBudget:
    args: SpecArgs
    # Whether SGLang would keep DFLASH's chain as (u, k, g) tuples. The chain tier then
    # uses those, and needs no factors.
    compact_chain: bool = False

    @property
    def schedule(self) -> BudgetSchedule:
        return schedule_of(self.args)

    @property
    def pool_width(self) -> int:
        """The tokens of each request for which SGLang's own scratch is priced."""
        if self.args.speculative_ddtree_state_per_node:
            return self.schedule.tiers[-1].width
        return self.args.speculative_dflash_block_size if self.compact_chain else 0

    def factor_rows(self, requests: int) -> int:
        """The most nodes whose factors a step keeps, with up to that many requests."""
        schedule = self.schedule
        mean_width = schedule.mean_width(requests)
        if not self.compact_chain or mean_width != self.pool_width:
            # SGLang's warm-up gives every request the mean width.
            return requests * mean_width
        rows = (
            min(tier.max_batch or requests, requests) * tier.width
            for tier in schedule.tiers
            if not tier.chain or tier.width != self.pool_width
        )
        return max(rows, default=0)

    def divide(
        self,
        free_gib: float,
        size_pool: Callable[[float], float],
        params: Mamba2CacheParams,
        scheduler: Callable[[], SchedulerArgs],
        slots_per_request: int,
    ) -> float:
        """The GiB left for the KV cache.

        `size_pool` is SGLang's sizing at `pool_width`. It publishes a new
        `max_mamba_cache_size`, and returns what the pool leaves of its GiB.
        """
        slot_gib = params.mamba_cache_per_req / GIB
        reserved = self._wide_states_gib(params, scheduler().max_running_requests)
        one_request = slots_per_request * slot_gib
        self._require(reserved + one_request, free_gib, "the states of one request")
        left = size_pool(free_gib - reserved)
        slots = scheduler().max_mamba_cache_size
        scratch = free_gib - left - slots * slot_gib
        self._require(scratch + one_request, free_gib, "the states of the verify steps")
        if slots < slots_per_request:
            raise ValueError(
                f"DDTREE is {one_request - slots * slot_gib:.2f} GiB short of memory "
                f"for recurrent states: a request needs {slots_per_request} slots, and "
                f"the pool has {slots}. Raise --mem-fraction-static, "
                "--mamba-full-memory-ratio or --max-mamba-cache-size."
            )
        requests = min(scheduler().max_running_requests, slots // slots_per_request)
        left -= self._factors_gib(params, requests)
        self._require(free_gib - left, free_gib, f"the states of {requests} requests")
        return left

    def _wide_states_gib(self, params: Mamba2CacheParams, requests: int) -> float:
        """With a state per node, the wider tiers' states beyond `pool_width`."""
        if not self.args.speculative_ddtree_state_per_node:
            return 0.0
        node_bytes: int = params.mamba_cache_per_req
        return self.schedule.extra_nodes(requests) * node_bytes / GIB

    def _factors_gib(self, params: Mamba2CacheParams, requests: int) -> float:
        if self.args.speculative_ddtree_state_per_node:
            return 0.0
        # Not at the top: every server imports this module, and this loads kernels.
        from .kernels.gdn.factors import Factors

        lead, shape = (len(params.layers), 1), params.shape
        conv = torch.empty(
            (*lead, *shape.conv[0]), dtype=params.dtype.conv, device="meta"
        )
        states = torch.empty((*lead, *shape.temporal), device="meta")
        return Factors.allocate(conv, states, self.factor_rows(requests)).nbytes / GIB

    def _require(self, needed_gib: float, free_gib: float, what: str) -> None:
        """Stop the server unless `free_gib` holds `what`, with some to spare."""
        if free_gib > needed_gib:
            return
        remedies = "Raise --mem-fraction-static or --tp-size"
        if self.args.speculative_ddtree_state_per_node:
            remedies += (
                ", or lower --max-running-requests. Each node keeps a whole state "
                "here, which a gated-delta-net model avoids with "
                "--speculative-ddtree-budget 63 or less and without "
                "--speculative-ddtree-state-per-node"
            )
        else:
            remedies += ", or lower --max-running-requests"
        raise ValueError(
            f"DDTREE is {needed_gib - free_gib:.2f} GiB short of GPU memory: {what} "
            f"take {needed_gib:.2f} GiB, and {free_gib:.2f} GiB is left for them. "
            f"{remedies}."
        )
