"""Add to a step's output what its requests ask for beside the tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.layers.logprob_processor import compute_spec_logprobs

if TYPE_CHECKING:
    from ..decode_step import DecodeStep


def add_outputs(step: DecodeStep) -> None:
    if step.batch.return_logprob:
        step.keep_path_logits()
        tokens = step.accepted.tokens
        compute_spec_logprobs(
            step.batch, step.output, tokens.view(-1), chain_stride=tokens.shape[1]
        )
