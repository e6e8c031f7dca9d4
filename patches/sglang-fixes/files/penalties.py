"""Give SGLang's penalizers the earlier tokens of a request that was retracted.

Each prefill starts them empty, so a resumed request would forget what it has said.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.sampling import penaltylib

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


def restore_histories(batch: ScheduleBatch) -> None:
    orchestrator = batch.sampling_info.penalizer_orchestrator
    if orchestrator is None or not orchestrator.is_required:
        return
    penalizers = [one for one in orchestrator.penalizers.values() if one.is_prepared()]
    for row, req in enumerate(batch.reqs):
        if not req.output_ids:
            continue
        tokens, counts = torch.tensor(list(req.output_ids)).unique(return_counts=True)
        tokens, counts = tokens.to(batch.device), counts.to(batch.device)
        params = req.sampling_params
        for one in penalizers:
            if isinstance(one, penaltylib.BatchedFrequencyPenalizer):
                penalties = counts.float() * params.frequency_penalty
                one.cumulated_frequency_penalties[row, tokens] = penalties
            elif isinstance(one, penaltylib.BatchedPresencePenalizer):
                one.cumulated_presence_penalties[row, tokens] = params.presence_penalty
            elif isinstance(one, penaltylib.BatchedRepetitionPenalizer):
                factor = params.repetition_penalty
                one.cumulated_repetition_penalties[row, tokens] = factor
            elif isinstance(one, penaltylib.BatchedMinNewTokensPenalizer):
                one.len_output_tokens[row] = len(req.output_ids)
