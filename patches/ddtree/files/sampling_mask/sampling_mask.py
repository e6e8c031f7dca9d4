"""The tokens that each accepted token was drawn from, for `return_sampling_mask`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.speculative.spec_sampling_mask import SpeculativeSamplingMaskCapture

from .compat.sampling_info import sampling_of
from .kernels.sample import sample_probabilities_reference

if TYPE_CHECKING:
    from .decode_step import DecodeStep


def mask_capture(
    step: DecodeStep, requests: torch.Tensor
) -> SpeculativeSamplingMaskCapture:
    """For the paths of these rows of the batch alone, in that order.

    SGLang's `from_logits` filters as its own verify kernel does, which can leave out a
    token that plain decoding, and so a tree, may draw.
    """
    info, probabilities = step.batch.sampling_info, None
    if (sampling := sampling_of(info, step.layout.positions)) is not None:
        assert step.output.next_token_logits is not None
        rows = step.accepted.rows[requests]
        limits = sampling.top_ks, sampling.top_ps, sampling.min_ps
        probabilities = sample_probabilities_reference(
            step.output.next_token_logits[rows.view(-1)],
            sampling.temperatures[requests],
            *(limit[requests] for limit in limits),
        )
        probabilities = probabilities.float().unflatten(0, rows.shape)
    assert info.sampling_mask_top_ks is not None
    return SpeculativeSamplingMaskCapture(
        target_probs=probabilities,
        batch_indices=torch.arange(len(requests), device=requests.device),
        max_top_k=max(info.sampling_mask_top_ks),
        support_capture_indices=info.sampling_support_logprobs_capture_indices,
    )
