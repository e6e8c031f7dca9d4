"""Put the accepted path's log-probabilities on the requests, as plain decoding does."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from sglang.srt.environ import envs

from .compat.logprobs import logprobs_of
from .step import path_logprobs, token_logprobs

if TYPE_CHECKING:
    import torch

    from .compat.names import Req
    from .kernels.walk import Accepted
    from .sampling import Sampling

T = TypeVar("T")


def add_logprobs(
    reqs: list[Req],
    counts: list[int],
    logits: torch.Tensor,
    accepted: Accepted,
    sampling: Sampling | None,
) -> None:
    """`counts` are the tokens that each request took; a stop can cut a path short."""
    if envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get():
        sampling = None
    logprobs = path_logprobs(logits, accepted, sampling)
    chosen = token_logprobs(logprobs, accepted).tolist()
    if top_count := max(logprobs_of(req).top_logprobs_num for req in reqs):
        top_values, top_ids = (part.tolist() for part in logprobs.topk(top_count))

    for row, (req, count) in enumerate(zip(reqs, counts, strict=True)):
        if not req.return_logprob:
            continue
        out = logprobs_of(req)
        _extend(out.output_token_logprobs_val, chosen[row][:count])
        _extend(out.output_token_logprobs_idx, list(req.output_ids[-count:]))
        if wanted := out.top_logprobs_num:
            values, ids = top_values[row][:count], top_ids[row][:count]
            _extend(out.output_top_logprobs_val, [top[:wanted] for top in values])
            _extend(out.output_top_logprobs_idx, [top[:wanted] for top in ids])
        if (tokens := out.token_ids_logprob) is not None:
            values = logprobs[row, :count][:, tokens].tolist()
            _extend(out.output_token_ids_logprobs_val, values)
            _extend(out.output_token_ids_logprobs_idx, [tokens] * count)


def _extend(entries: list[T] | None, more: list[T]) -> None:
    assert entries is not None, "SGLang creates the lists that a request asks for."
    entries.extend(more)
