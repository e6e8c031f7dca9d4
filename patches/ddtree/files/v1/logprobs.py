"""Log-probabilities of the accepted path, put on the requests as plain decoding would."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.environ import envs

from .step import path_logprobs, token_logprobs


def add_logprobs(
    reqs: list[Any], counts: list[int], logits: torch.Tensor, accepted: Any, sampling: Any
) -> None:
    """`counts` are the tokens that each request took, fewer than its path where it stopped."""
    if envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get():
        sampling = None
    logprobs = path_logprobs(logits, accepted, sampling)
    chosen = token_logprobs(logprobs, accepted).tolist()
    # 0.5.13 gathers a request's log-probability fields in an object of their own.
    outputs = [getattr(req, "logprob", req) for req in reqs]
    if top_count := max(output.top_logprobs_num for output in outputs):
        top_values, top_ids = (part.tolist() for part in logprobs.topk(top_count))

    for row, (req, output, count) in enumerate(zip(reqs, outputs, counts, strict=True)):
        if not req.return_logprob:
            continue
        output.output_token_logprobs_val.extend(chosen[row][:count])
        output.output_token_logprobs_idx.extend(req.output_ids[-count:])
        if wanted := output.top_logprobs_num:
            output.output_top_logprobs_val.extend(top[:wanted] for top in top_values[row][:count])
            output.output_top_logprobs_idx.extend(top[:wanted] for top in top_ids[row][:count])
        if (ids := output.token_ids_logprob) is not None:
            output.output_token_ids_logprobs_val.extend(logprobs[row, :count][:, ids].tolist())
            output.output_token_ids_logprobs_idx.extend([ids] * count)
