"""What a tier of the budget schedule needs from the target: a backend, graphs and node states.

SGLang's backends and graphs fix the verify width when they are built, and follow a tree only if
`speculative_eagle_topk` exceeds 1 at that moment. So each tier is built under arguments of its own,
and stands in the model runner while it verifies.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .schedule import Tier

if TYPE_CHECKING:
    from .layout import TreeLayout

TREE_TOPK = 2


@dataclass(frozen=True)
class Stage:
    """What the target runs one tier's verify steps with."""

    tier: Tier
    attn_backend: Any
    graph_runner: Any
    layout: TreeLayout | None  # None for the chain.
    mamba_cache: Any  # None for a dense model.

    def with_graphs(self, graph_runner: Any) -> Stage:
        """This stage, once its graphs are captured."""
        if self.layout is not None:
            self.layout.after_capture()
        return replace(self, graph_runner=graph_runner)

    @contextmanager
    def installed(self, runner: Any, *, graphs: bool = True) -> Iterator[None]:
        """Put this stage in the model runner for a while."""
        name = "graph_runner" if "graph_runner" in vars(runner) else "decode_cuda_graph_runner"
        parts = {"attn_backend": self.attn_backend, name: self.graph_runner if graphs else None}
        with ExitStack() as stack:
            stack.enter_context(overridden(runner, **parts))
            if self.mamba_cache is not None:
                pool = runner.req_to_token_pool.mamba_pool
                stack.enter_context(overridden(pool, mamba_cache=self.mamba_cache))
            yield


def is_tree_target(runner: Any) -> bool:
    """Whether this model runner verifies trees. The drafter's runs as plain DFlash."""
    return bool(runner.spec_algorithm.is_ddtree() and not runner.is_draft_worker)


def largest_batch(runner: Any, tier: Tier) -> int:
    """The most requests that one step of this tier can hold."""
    requests: int = runner.req_to_token_pool.size
    return min(tier.max_batch or requests, requests)


def graph_sizes(configured: list[int], smallest: int, largest: int) -> list[int]:
    """The configured sizes that fall in a tier, and its end: no batch is padded out of its tier."""
    end = min(largest, max(configured, default=0))
    return sorted(size for size in {*configured, end} if smallest <= size <= end)


@contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes for a while, past any guard against writing them."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
