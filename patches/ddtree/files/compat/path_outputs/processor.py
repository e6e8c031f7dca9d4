"""Add to a step's output what its requests ask for beside the tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.layers.logprob_processor import compute_spec_v2_logprobs

if TYPE_CHECKING:
    from ..decode_step import DecodeStep


def add_outputs(step: DecodeStep) -> None:
    if step.batch.return_logprob:
        tokens, rows = step.accepted.tokens, step.accepted.rows
        step.keep_path_logits()
        in_order = torch.arange(rows.numel(), device=rows.device)
        compute_spec_v2_logprobs(
            step.batch, step.output, tokens.view(-1), in_order, rows.shape[1] - 1
        )
