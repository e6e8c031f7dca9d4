"""What can be told of a host's package without reading its files."""

from __future__ import annotations

import os
import sys
import time
from typing import NamedTuple

from patchkit.remote.session import Session
from patchkit.remote.site import manifest

METADATA = ("METADATA", "WHEEL", "entry_points.txt", "top_level.txt")
_CLOCK_GRAIN_NS = 10**9


class Description(NamedTuple):
    version: str  # SGLang's.
    python: str  # Such as "3.12".
    metadata: dict[str, bytes]  # The dist-info files, by name.


def fingerprint(session: Session) -> str | None:
    """A hash of the files' metadata, which changes whenever a file does.

    None during a deployment, and while a file is so new that another write could fall in the same
    tick of the clock.
    """
    install = session.install
    if install.has_leftovers():
        return None
    files = manifest.walk(install.package)
    for book in (install.record, install.state / "state.json"):
        if book and book.exists():
            files[str(book)] = book.stat()
    if max(info.st_ctime_ns for info in files.values()) > time.time_ns() - _CLOCK_GRAIN_NS:
        return None
    facts = [(path, manifest.stamp(info)) for path, info in files.items()]
    return manifest.sha256(os.fsencode(repr((str(install.package), sorted(facts)))))


def describe(session: Session) -> Description:
    install = session.install
    files = {name: install.dist_info / name for name in METADATA} if install.dist_info else {}
    metadata = {name: path.read_bytes() for name, path in files.items() if path.is_file()}
    return Description(install.version, "{}.{}".format(*sys.version_info), metadata)
