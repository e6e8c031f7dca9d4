"""The verify steps of requests that ask to be traced, for /server_info.

`patchkit verify --live` must know that its own requests left the chain, and on a busy
server the totals are mostly other clients'.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    from .compat.names import Req
    from .kernels.walk import Accepted

RID_PREFIX = "ddtree-trace-"
MAX_REQUESTS = 16
MAX_STEPS = 256


def is_traced(batch: ScheduleBatch) -> bool:
    """Such a batch runs a tree where it may, and never DFlash's own step."""
    traced = (req.rid.startswith(RID_PREFIX) for req in batch.reqs)
    return bool(batch.return_logprob) and any(traced)


class Traces:
    """Maps a request id to [tokens, whether it left the chain] for each step."""

    def __init__(self) -> None:
        self.steps: dict[str, list[list[int]]] = {}

    def record(self, reqs: Sequence[Req], accepted: Accepted) -> None:
        """This synchronizes with the device if the batch has a traced request."""
        for row, req in enumerate(reqs):
            if not req.rid.startswith(RID_PREFIX):
                continue
            steps = self.steps.setdefault(req.rid, [])
            if len(steps) < MAX_STEPS:
                steps.append([int(accepted.lengths[row]), int(accepted.off_chain[row])])
            if len(self.steps) > MAX_REQUESTS:
                del self.steps[next(iter(self.steps))]
