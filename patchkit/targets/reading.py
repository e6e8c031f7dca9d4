"""Read a host's package. A host's replies are not trusted: their form and size are checked."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from patchkit import progress
from patchkit.errors import BadInput, Refused
from patchkit.files import File, check_path
from patchkit.remote.site.description import Description, describe
from patchkit.targets.connection import Connection

if TYPE_CHECKING:
    from patchkit.remote.deploy.listing import Listing

MAX_FILES = 100_000
MAX_BYTES = 2 << 30


def read_listing(connection: Connection) -> Listing:
    # Imported late: a pull that finds nothing changed needs none of the deployment's code.
    from patchkit.remote.deploy.listing import listing as list_package

    listing = connection.call(list_package)
    paths = {*listing.files, *listing.pristine, *listing.deployed}
    if len(paths) > MAX_FILES or listing.size > MAX_BYTES:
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
            raise connection.bad_reply(
                f"the path {path!r}, which is outside the package"
            ) from error
    return listing


def read_description(connection: Connection) -> Description:
    found = connection.call(describe)
    versions = re.fullmatch(
        r"[\w.+!-]{1,100} \d+\.\d+", f"{found.version} {found.python}", re.ASCII
    )
    if not versions or not all(re.fullmatch(r"\w[\w.]*", name) for name in found.metadata):
        raise connection.bad_reply("a malformed description")
    return found


class Download:
    """Downloads the files with these `hashes` that a host has, in its package or in its store.

    They arrive in order while they are read, so keep the connection open until `finish`. They are
    buffered in a temporary file, not in memory.
    """

    def __init__(
        self, connection: Connection, listing: Listing, hashes: Iterable[str], folder: Path
    ) -> None:
        have: dict[str, str | None] = dict.fromkeys(listing.stored)
        have.update((digest, path) for path, digest in listing.files.items())
        self._wanted = {digest: have[digest] for digest in hashes if digest in have}
        self._connection = connection
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - lives as long as we do.
        weakref.finalize(self, self._file.close)
        self._places: dict[str, tuple[int, int]] = {}
        self._arrivals = self._receive()

    def __contains__(self, digest: str) -> bool:
        return digest in self._wanted

    def read(self, digest: str) -> bytes:
        for _ in () if digest in self._places else self._arrivals:
            if digest in self._places:
                break
        start, end = self._places[digest]
        self._file.flush()
        return os.pread(self._file.fileno(), end - start, start)

    def finish(self) -> None:
        if left := len(self._wanted) - len(self._places):
            with progress.task(f"reading {self._connection.host.name}", left) as advance:
                for _ in self._arrivals:
                    advance(1)
                advance(1)

    def _receive(self) -> Iterator[None]:
        """Receive the files, yielding after each but the last.

        The stream has then been read to its end when the last file is used, so nothing can fail
        later.
        """
        from patchkit.remote.deploy.listing import contents

        wanted = [(path, digest) for digest, path in self._wanted.items()]
        batches = self._connection.stream(contents, wanted)
        start, end, hasher = 0, 0, hashlib.sha256()
        for data, is_last in itertools.chain.from_iterable(batches):
            hasher.update(data)
            end += self._file.write(data)
            if len(self._places) == len(wanted) or end > MAX_BYTES or not (data or is_last):
                raise self._connection.bad_reply("a malformed file")
            if not is_last:
                continue
            path, digest = wanted[len(self._places)]
            if hasher.hexdigest() != digest:
                where = f"{(path or digest)!r} changed on {self._connection.host.name}"
                raise Refused(f"{where} while it was being read", "try again.")
            self._places[digest] = (start, end)
            start, hasher = end, hashlib.sha256()
            if len(self._places) < len(wanted):
                yield
        if len(self._places) < len(wanted):
            raise self._connection.bad_reply("too few files")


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
