"""Read a batch's sampling settings from SGLang's SamplingBatchInfo."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..sampling import Sampling

if TYPE_CHECKING:
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo


def sampling_of(info: SamplingBatchInfo, positions: torch.Tensor) -> Sampling | None:
    """None if every request is greedy. `positions` are those of the tree's nodes."""
    if info.is_all_greedy:
        return None
    return Sampling(
        temperatures=info.temperatures,
        top_ks=info.top_ks,
        top_ps=info.top_ps,
        min_ps=info.min_ps,
        seeds=info.sampling_seed,
        positions=positions,
        truncates=(
            info.need_top_k_sampling
            or info.need_top_p_sampling
            or info.need_min_p_sampling
        ),
        has_min_p=info.need_min_p_sampling,
    )
