"""What the target needs to verify one tier: a backend, CUDA graphs and node states.

SGLang's backends and graphs fix the verify width when they are built. So each tier is
built under arguments of its own, and is installed in the model runner while it runs.

Adaptive speculation switches its `SpecRuntimeState` in the same way. That class is not
used here: it describes EAGLE's draft stages, and has no place for a tree's layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
    from sglang.srt.model_executor.model_runner import ModelRunner

    from .layout import TreeLayout
    from .pools import NodeStates
    from .schedule import Tier
    from .stages import GraphRunner


@dataclass(frozen=True)
class Stage:
    """What the target runs one tier's verify steps with."""

    tier: Tier
    attn_backend: AttentionBackend
    graph_runner: GraphRunner | None
    layout: TreeLayout | None  # None for the chain.
    node_states: NodeStates | None  # None for a dense model.

    def with_graphs(self, graph_runner: GraphRunner | None) -> Stage:
        """This stage, once its graphs are captured."""
        if self.layout is not None:
            self.layout.after_capture()
        return replace(self, graph_runner=graph_runner)


def request_pool(runner: ModelRunner) -> ReqToTokenPool:
    assert runner.req_to_token_pool is not None
    return runner.req_to_token_pool


def largest_batch(runner: ModelRunner, tier: Tier) -> int:
    """The most requests that one step of this tier can hold."""
    requests: int = request_pool(runner).size
    return min(tier.max_batch or requests, requests)


def graph_sizes(configured: list[int], smallest: int, largest: int) -> list[int]:
    """The configured batch sizes that fall in a tier, and the tier's largest.

    With the largest, no batch has to be padded to a size of the next tier.
    """
    end = min(largest, max(configured, default=0))
    return sorted(size for size in {*configured, end} if smallest <= size <= end)


@contextmanager
def overridden(settings: object, **values: object) -> Iterator[None]:
    """Change fields of ServerArgs or of a graph config while something is built."""
    before = {name: getattr(settings, name) for name in values}
    try:
        for name, value in values.items():
            setattr(settings, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)
