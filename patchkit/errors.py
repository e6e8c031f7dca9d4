"""The errors that patchkit reports. Each carries a message, a hint and an exit status."""

from __future__ import annotations


class PatchkitError(Exception):
    """`message` says what happened, and `hint` what to do next."""

    exit_status = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class CheckFailed(PatchkitError):
    """A check ran and did not pass."""


class DoesNotFit(PatchkitError):
    """A step, a selector or a hunk has no single place in the tree."""


class BadInput(PatchkitError):
    """An argument or a file is wrong."""

    exit_status = 2


class Refused(PatchkitError):
    """Going on would lose something: drift, unsaved edits, another's lock."""

    exit_status = 3


class Unreachable(PatchkitError):
    """A host did not answer."""

    exit_status = 4


class Undecided(PatchkitError):
    """A check ran, and showed neither a pass nor a failure."""

    exit_status = 5
