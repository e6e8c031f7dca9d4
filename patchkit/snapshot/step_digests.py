"""Recognise a step by what it changes, as `git patch-id` recognises a commit.

Unlike a patch id, the digest leaves out the context lines, so it stays the same when a step
before it changes the lines nearby.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from patchkit.snapshot.record import AppliedStep
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.snapshot.snapshot import Snapshot

_HELD = "held"
_COMMIT = b"commit "
_CHANGE = (b"+", b"-", b"diff ", b"new ")  # The last two name a file and give its mode.


def step_digests(snapshot: Snapshot) -> list[tuple[AppliedStep, str]]:
    """Each applied step that changed files, with a hash of the lines that it adds and removes."""
    span = f"{snapshot.base().commit}..{snapshot.applied_files().commit}"
    options = ("--reverse", "--format=commit %H", "--unified=0", "--text", "--no-renames")
    changed: dict[str, list[bytes]] = {}
    for line in snapshot.git.run("log", *options, span).split(b"\n"):
        if line.startswith(_COMMIT):
            lines = changed.setdefault(line[len(_COMMIT) :].decode(), [])
        elif line.startswith(_CHANGE):
            lines.append(line)
    return [
        (step, hashlib.sha256(b"\n".join(sorted(changed[commit]))).hexdigest())
        for commit, step in snapshot.step_commits().items()
    ]


def remember_steps(snapshot: Snapshot) -> None:
    """Note that the workspace has held what is applied. Call it before that is replaced."""
    if snapshot.record.steps:
        digests = [digest for _, digest in step_digests(snapshot)]
        remember_held(snapshot.workspace, [snapshot.tree_id, *digests])


def remember_held(workspace: Workspace, digests: Iterable[str]) -> None:
    """A push may take these off a host, even if someone else deployed them."""
    if new := sorted(set(digests) - recall_held(workspace)):
        with suppress(OSError), (workspace.state / _HELD).open("a") as stream:
            stream.write("\n".join(["", *new]))


def recall_held(workspace: Workspace) -> set[str]:
    with suppress(OSError):
        return set((workspace.state / _HELD).read_text(errors="replace").split())
    return set()
