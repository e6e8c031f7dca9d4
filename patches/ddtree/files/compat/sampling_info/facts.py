"""Read a batch's sampling settings from SGLang's SamplingBatchInfo."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..sampling import Sampling

if TYPE_CHECKING:
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo


def sampling_of(info: SamplingBatchInfo, positions: torch.Tensor) -> Sampling | None:
    """None if every request is greedy. `positions` are those of the tree's nodes."""
    if info.facts.all_greedy:
        return None
    assert info.temperatures is not None and info.top_ks is not None
    assert info.top_ps is not None and info.min_ps is not None
    return Sampling(
        temperatures=info.temperatures,
        top_ks=info.top_ks,
        top_ps=info.top_ps,
        min_ps=info.min_ps,
        seeds=info.sampling_seeds,
        positions=positions,
        truncates=info.facts.truncates,
        has_min_p=info.facts.need_min_p,
    )
