"""The state that the operations of one connection share."""

from __future__ import annotations

import select
from collections.abc import Callable
from functools import cached_property
from typing import Any

from patchkit.errors import CheckFailed
from patchkit.remote.site.install import Install, locate


class Session:
    """`name` is the host's name as the user typed it, for hints."""

    def __init__(self, send: Callable[[str, Any], None], line: int | None = None) -> None:
        self.send = send
        self.name = "HOST"
        self.heartbeat = 0.25
        self.warnings: list[str] = []
        self.completed_rollback = False
        # A fleet's hosts are checked first and changed later. These come from that first pass:
        # what each import check found, and the history that a rollback saw.
        self.tried: dict[object, list[str] | None] = {}
        self.first_history: object = None
        # The descriptor that requests arrive on. Mid-operation, readable means closed.
        self.line = line

    @cached_property
    def install(self) -> Install:
        """The SGLang that this Python imports. Raises a PatchkitError if there is none."""
        return locate()

    def note(self, text: str) -> None:
        self.send("note", text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:  # A fleet's hosts are checked twice.
            self.warnings.append(text)
            self.send("warning", text)

    def require_connection(self) -> None:
        """Raise if the connection has dropped, to stop work that nobody is waiting for."""
        if self.line is not None and select.select([self.line], [], [], 0)[0]:
            raise CheckFailed("the connection dropped")
