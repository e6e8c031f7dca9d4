"""Where a request keeps its log-probabilities."""

from __future__ import annotations

from sglang.srt.managers.schedule_batch import Req, ReqLogprob


def logprobs_of(req: Req) -> ReqLogprob:
    return req.logprob
