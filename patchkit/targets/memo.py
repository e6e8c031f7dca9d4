"""A cache in the workspace for slow results about hosts. It is safe to delete."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from patchkit.files import Files, write_atomically
from patchkit.remote.site.manifest import sha256
from patchkit.workspace import Workspace

FORMAT = 1
Entries = dict[str, tuple[str, bool]]
"""By path, a file's SHA-256 and whether it is executable."""


def recall(workspace: Workspace, name: str, key: str) -> Any:
    """The value last kept under `name`, if it was kept for `key`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        memo = json.loads((workspace.state / "hosts" / f"{name}.json").read_bytes())
        if memo["format"] == FORMAT and memo["key"] == key:
            return memo["value"]
    return None


def keep(workspace: Workspace, name: str, key: str, value: object) -> None:
    memo = {"format": FORMAT, "key": key, "value": value}
    with suppress(OSError):
        write_atomically(workspace.state / "hosts" / f"{name}.json", json.dumps(memo).encode())


def hash_files(files: Files) -> Entries:
    return {
        path: (sha256(file.data), file.executable)
        for path in files.paths()
        if (file := files.get(path))
    }


def hash_base(workspace: Workspace, base: Files, content_hash: str) -> Entries:
    """`hash_files` of a snapshot's base, which its lock names by `content_hash`."""
    if kept := recall(workspace, "base", content_hash):
        return {path: (digest, executable) for path, (digest, executable) in kept.items()}
    entries = hash_files(base)
    keep(workspace, "base", content_hash, entries)
    return entries
