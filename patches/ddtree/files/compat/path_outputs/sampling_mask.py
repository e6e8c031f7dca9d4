"""Add to a step's output what its requests ask for beside the tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.layers.logprob_processor import compute_spec_logprobs

from ..sampling_mask import mask_capture

if TYPE_CHECKING:
    from ..decode_step import DecodeStep


def add_outputs(step: DecodeStep) -> None:
    if (rows := step.batch.sampling_info.sampling_mask_batch_indices) is not None:
        step.output.sampling_mask_output = mask_capture(step, rows).build_output(
            out_tokens=step.accepted.tokens[rows],
            commit_lens=step.accepted.lengths[rows],
        )
    if step.batch.return_logprob:
        step.keep_path_logits()
        tokens = step.accepted.tokens
        compute_spec_logprobs(
            step.batch, step.output, tokens.view(-1), chain_stride=tokens.shape[1]
        )
