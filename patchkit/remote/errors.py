"""Turn any exception into one of `patchkit.errors`, and carry it to another process."""

from __future__ import annotations

import traceback
from collections.abc import Iterable

from patchkit.errors import BadInput, CheckFailed, DoesNotFit, PatchkitError, Refused, Unreachable

KINDS = {kind.__name__: kind for kind in (CheckFailed, DoesNotFit, BadInput, Refused, Unreachable)}


def kind_of(error: PatchkitError) -> str:
    """The key in KINDS of the class that `error` has on the other side."""
    return next((name for name, kind in KINDS.items() if isinstance(error, kind)), "CheckFailed")


def as_error(error: Exception) -> PatchkitError:
    if isinstance(error, PatchkitError):
        return error
    if isinstance(error, OSError):
        place = f": {error.filename}" if error.filename else ""
        hint = "check the free space on the host, and that this user may write there."
        return CheckFailed(f"{error.strerror or error}{place}", hint)
    details = "".join(traceback.format_exception(type(error), error, error.__traceback__, -3))
    return CheckFailed(f"the agent failed\n{indent(details.splitlines())}", "please report this.")


def indent(lines: Iterable[str], limit: int = 40) -> str:
    """Lines to follow the first line of a message."""
    shown = list(lines)
    if len(shown) > limit:
        shown[limit:] = [f"... and {len(shown) - limit} more"]
    return "\n".join(f"  {line}" for line in shown)
