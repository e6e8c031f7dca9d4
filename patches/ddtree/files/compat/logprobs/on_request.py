"""Where a request keeps its log-probabilities."""

from __future__ import annotations

from sglang.srt.managers.schedule_batch import Req


def logprobs_of(req: Req) -> Req:
    return req
