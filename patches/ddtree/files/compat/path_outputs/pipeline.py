"""Add to a step's output what its requests ask for beside the tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.sampling.verify_accept import BlockAccept

from ..sampling_mask import mask_capture

if TYPE_CHECKING:
    from ..decode_step import DecodeStep


def add_outputs(step: DecodeStep) -> None:
    """It also adds the paths to the penalties' history, and may cut one short."""
    batch, accepted = step.batch, step.accepted
    capture, rows = None, batch.sampling_info.sampling_mask_batch_indices
    if rows is not None:
        capture = mask_capture(step, rows)
    if batch.return_logprob:
        step.keep_path_logits()
    as_block = BlockAccept(
        tokens=accepted.tokens,
        accept_lens=accepted.lengths,
        num_correct_drafts=accepted.counts[:, 1],
        bonus_tokens=accepted.bonus,
        new_seq_lens=batch.seq_lens + accepted.lengths,
    )
    kept = step.rules.verify.commit(as_block, logits_output=step.output)
    step.accepted = accepted._replace(lengths=kept.accept_lens, bonus=kept.bonus_tokens)
    if capture is not None:
        step.output.sampling_mask_output = capture.build_output(
            accept_tokens=kept.tokens[rows], accept_lens=kept.accept_lens[rows]
        )
