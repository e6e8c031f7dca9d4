"""The releases of SGLang that a kit can carry. Two do not fit one kit."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Release:
    version: str
    series: str  # The kit's own, which is applied beside ddtree.
    no_prefill_graphs: str
    # Whether the kit carries FlashInfer and stands in for FlashAttention 3, and builds and checks
    # the CUDA modules ahead. Otherwise attention is Triton's, and servers build what they need.
    all_backends: bool


OLDEST = Release("0.5.11", "gcc12", "--disable-piecewise-cuda-graph", all_backends=True)
NEWEST = Release("1.0.1", "fewer-libraries", "--disable-prefill-cuda-graph", all_backends=False)
RELEASES = {release.version: release for release in (OLDEST, NEWEST)}


def carried_by(kit: Path) -> Release:
    return NEWEST if any(kit.glob(f"wheels/sglang-{NEWEST.version}-*")) else OLDEST
