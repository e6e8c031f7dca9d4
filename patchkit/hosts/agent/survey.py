"""The operations that read a host's package, for `pull` and `adopt`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import manifest, recovery
from .failure import Failure
from .session import Session
from .standing import Standing

_PIECE = 4 << 20


def listing(session: Session) -> dict[str, Any]:
    """`files` is what is there: [hash, executable, size]. `pristine` is what was installed."""
    recovery.require_settled(session)
    standing = Standing(session.install)
    package = session.install.package
    files = {
        path: (digest, manifest.is_executable(info), info.st_size)
        for path, info in manifest.walk(package).items()
        if (digest := manifest.file_hash(f"{package}/{path}"))
    }
    if standing.original_record is None:
        found = {path: entry[0] for path, entry in files.items()}
        pristine = manifest.overlaid(found, standing.side("original"))
    else:
        pristine = standing.pristine
    stored = {
        content["sha256"]: content["executable"]
        for file in standing.files.values()
        for content in (file["original"], file["new"])
        if content and standing.store.get(content["sha256"]) is not None
    }
    return {
        "files": files,
        "pristine": pristine,
        "record": standing.original_record,
        "deployed": standing.side("new"),
        "series": standing.current["series"] if standing.current else [],
        "stored": stored,
    }


def contents(session: Session, wanted: list[tuple[str | None, str]]) -> Iterator[list[Any]]:
    """Send each (path, hash), from the store where the path is None.

    Yields lists of (bytes, ends a file), so that small files share a message and large ones span
    several.
    """
    store = Standing(session.install).store
    batch: list[tuple[bytes, bool]] = []
    size = 0
    for path, digest in wanted:
        data = (
            store.get(digest)
            if path is None
            else manifest.read(f"{session.install.package}/{path}")
        )
        if data is None:
            raise Failure(f"{path or digest} went away while it was read", "try again.")
        for start in range(0, len(data) or 1, _PIECE):
            batch.append((data[start : start + _PIECE], start + _PIECE >= len(data)))
            size += len(batch[-1][0])
            if size >= _PIECE // 8:
                yield batch
                batch, size = [], 0
    yield batch
