"""Keep what `verify` learns from each file, so that it parses only the files that changed."""

from __future__ import annotations

import hashlib
import marshal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from patchkit.files import File, write_atomically

T = TypeVar("T")


class FileCache:
    """Facts that depend only on one file's path and bytes. The cache is safe to delete."""

    def __init__(self, path: Path | None = None, version: str = "") -> None:
        """`version` names the code that computes the facts. Without a path, nothing is stored."""
        self._path, self._version = path, version
        self._stored: dict[tuple[str, str, bytes], Any] = {}
        self._used: dict[tuple[str, str, bytes], Any] = {}
        with suppress(OSError, EOFError, ValueError, TypeError):
            version, stored = marshal.loads(path.read_bytes() if path else b"")
            self._stored = stored if version == self._version else {}

    def get(self, fact: str, path: str, file: File | None, compute: Callable[[], T]) -> T:
        """The cached fact, or else `compute`'s result, which must be of plain built-in types."""
        if file is None:
            return compute()
        key = _key(fact, path, file)
        if key not in self._used:
            self._used[key] = self._stored[key] if key in self._stored else compute()
        return self._used[key]

    def has(self, fact: str, path: str, file: File) -> bool:
        return _key(fact, path, file) in self._stored

    def take(self, other: FileCache) -> None:
        """Merge in the facts that another process has computed."""
        self._used |= other._used

    def save(self, *, complete: bool) -> None:
        """Write the cache. After a `complete` run, drop the facts that it did not use."""
        if self._path and not self._used.keys() <= self._stored.keys():
            kept = self._used if complete else self._stored | self._used
            with suppress(OSError):
                write_atomically(self._path, marshal.dumps((self._version, kept)))


def _key(fact: str, path: str, file: File) -> tuple[str, str, bytes]:
    return fact, path, hashlib.sha256(file.data).digest()
