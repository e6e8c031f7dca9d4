"""What a step's result must hold for the next step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from sglang.srt.managers.utils import GenerationBatchResult
    from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2

    from ..decode_step import DecodeStep


def add_next_draft(
    worker: DFlashWorkerV2, step: DecodeStep, result: GenerationBatchResult
) -> None:
    assert result.new_seq_lens is not None
    held = [req.kv_allocated_len for req in step.batch.reqs]
    done = torch.get_device_module(worker.device).Event()
    done.record()
    result.next_draft_input = worker._make_next_draft_input_decode(
        verified_id=step.accepted.bonus,
        new_seq_lens=result.new_seq_lens,
        verify_done=done,
        cur_allocated_seq_lens_cpu=torch.tensor(held, dtype=torch.int32, device="cpu"),
    )
