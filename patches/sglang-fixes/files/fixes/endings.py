"""End a reply where plain decoding would, though a verify step adds several tokens.

SGLang tries each kind of ending on the whole step, in a fixed order. So a length limit
or a stop string hides a stop that came a few tokens earlier.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

# Its first argument is a Req, whose module differs between releases.
Check = Callable[[Any, int], None]


def at_the_earliest_ending(check: Check) -> Check:
    """Decorates `Req.update_finish_state`."""

    @functools.wraps(check)
    def checked(req: Any, new_accepted_len: int = 1) -> None:
        decided = req.finished() or req.to_finish is not None
        check(req, new_accepted_len)
        if decided or new_accepted_len < 2:
            return
        # A pattern that ends in `$` can match within the step, and not at its end.
        if req.finished() or req.sampling_params.stop_regex_strs:
            _move_ending_forward(req, new_accepted_len, check)
        if req.finished_len is not None:
            req.reasoning_tokens = min(req.reasoning_tokens, req.finished_len)

    return checked


def _move_ending_forward(req: Any, step_len: int, check: Check) -> None:
    """Give a copy of the request the step's tokens one by one, up to its ending."""
    start = len(req.output_ids) - step_len
    end = len(req.output_ids) if req.finished_len is None else req.finished_len
    trial = copy.copy(req)
    trial.output_ids = req.output_ids[:start]
    trial.finished_reason = trial.finished_len = None
    trial.grammar = None  # It has taken the whole step, and can only end at its end.
    for token in req.output_ids[start : end - 1]:
        trial.output_ids.append(token)
        check(trial, 1)
        if trial.finished():
            req.finished_reason = trial.finished_reason
            req.finished_len = len(trial.output_ids)
            # The check replaces a token that is outside the vocabulary.
            req.output_ids[req.finished_len - 1] = trial.output_ids[-1]
            return
