"""Read a host's package. What a host says is data: it is checked, and its size is bounded."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchkit import progress
from patchkit.errors import BadInput, Refused
from patchkit.files import File, check_path
from patchkit.hosts.connection import Connection

MAX_FILES = 100_000
MAX_BYTES = 2 << 30


@dataclass(frozen=True)
class Listing:
    """Hashes by path: `files` as they are, `pristine` as installed, `deployed` as pushed."""

    files: dict[str, str]
    executable: set[str]
    pristine: dict[str, str]
    deployed: dict[str, str | None]
    # As the installer wrote it. None for an editable install.
    record: bytes | None
    series: list[str]
    # The contents in the host's store, by hash, and whether each is executable.
    stored: dict[str, bool]
    sizes: dict[str, int]


def read_listing(connection: Connection) -> Listing:
    reply = connection.call("survey.listing")
    with connection.checking("listing"):
        entries = reply["files"]
        listing = Listing(
            files={path: str(entry[0]) for path, entry in entries.items()},
            executable={path for path, entry in entries.items() if entry[1]},
            pristine={path: str(digest) for path, digest in reply["pristine"].items()},
            deployed={path: digest and str(digest) for path, digest in reply["deployed"].items()},
            record=None if reply["record"] is None else b"" + reply["record"],
            series=[str(name) for name in reply["series"]],
            stored={digest: bool(flag) for digest, flag in reply["stored"].items()},
            sizes={str(entry[0]): int(entry[2]) for entry in entries.values()},
        )
        size = sum(abs(int(entry[2])) for entry in entries.values())
    paths = {*listing.files, *listing.pristine, *listing.deployed}
    if len(paths) > MAX_FILES or size > MAX_BYTES:
        raise BadInput(
            f"the package on {connection.host.name} is over the limit of {MAX_FILES:,} files "
            f"and {MAX_BYTES >> 30} GiB",
            "move models, logs and the like out of its sglang folder.",
        )
    for path in paths:
        try:
            check_path(path)
            os.fsencode(path)
        except (BadInput, UnicodeError) as error:
            raise connection.nonsense(f"the path {path!r}, which is outside the package") from error
    return listing


def read_description(connection: Connection) -> tuple[str, str, dict[str, bytes]]:
    """SGLang's version, Python's version, and the dist-info files."""
    reply = connection.call("survey.describe")
    with connection.checking("description"):
        version, python, metadata = reply["version"], reply["python"], reply["metadata"]
        if not re.fullmatch(r"[\w.+!-]{1,100} \d+\.\d+", f"{version} {python}", re.ASCII):
            raise ValueError
        for name, data in metadata.items():
            if not re.fullmatch(r"\w[\w.]*", name) or not isinstance(data, bytes):
                raise ValueError
    return str(version), str(python), metadata


class Download:
    """Contents from a host, by hash. They wait in a nameless file, to keep memory flat."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - lives as long as we do.
        self._places: dict[str, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def __contains__(self, digest: str) -> bool:
        return digest in self._places

    def read(self, digest: str) -> bytes:
        start, end = self._places[digest]
        return os.pread(self._file.fileno(), end - start, start)

    def fetch(self, connection: Connection, listing: Listing, hashes: Iterable[str]) -> None:
        """Get those of `hashes` that the host has, in its package or in its store."""
        have: dict[str, str | None] = dict.fromkeys(listing.stored)
        have.update((digest, path) for path, digest in listing.files.items())
        wanted = [(have[digest], digest) for digest in dict.fromkeys(hashes) if digest in have]
        if not wanted:
            return
        total = sum(listing.sizes.get(digest, 0) for _, digest in wanted)
        batches = connection.stream("survey.contents", wanted=wanted)
        label = f"reading {connection.host.name}"
        with progress.task(label, total) as advance, connection.checking("file"):
            self._receive((piece for batch in batches for piece in batch), wanted, advance)
        self._file.flush()
        if changed := [path or digest for path, digest in wanted if digest not in self]:
            raise Refused(
                f"{changed[0]!r} changed on {connection.host.name} while it was being read",
                "try again.",
            )

    def _receive(
        self,
        pieces: Iterable[Any],
        wanted: list[tuple[str | None, str]],
        advance: Callable[[int], None],
    ) -> None:
        start = end = self._file.tell()
        hasher, count = hashlib.sha256(), 0
        for data, is_last in pieces:
            hasher.update(data)
            end += self._file.write(data)
            advance(len(data))
            if end > MAX_BYTES or count >= len(wanted) or not (data or is_last):
                raise ValueError
            if is_last:
                self._places[hasher.hexdigest()] = (start, end)
                start, hasher, count = end, hashlib.sha256(), count + 1


class HashedFiles:
    """A package given as (hash, executable) by path, and a way to read a content."""

    def __init__(
        self, entries: Mapping[str, tuple[str, bool]], read: Callable[[str], bytes]
    ) -> None:
        self._entries = entries
        self._read = read

    def paths(self) -> Collection[str]:
        return self._entries.keys()

    def get(self, path: str) -> File | None:
        entry = self._entries.get(path)
        return File(self._read(entry[0]), entry[1]) if entry else None
