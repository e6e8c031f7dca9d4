"""Read the pristine package from a host, even from one that is patched."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from patchkit import progress
from patchkit.errors import PatchkitError, Refused
from patchkit.files import Files, Inside, Installed, SourcePackage
from patchkit.packages import SGLANG
from patchkit.remote.errors import indent
from patchkit.remote.redact import printable
from patchkit.remote.site import description, manifest
from patchkit.snapshot import Lock
from patchkit.targets import memo
from patchkit.targets.config import find_host
from patchkit.targets.connection import connect
from patchkit.targets.memo import Entries
from patchkit.targets.reading import Download, HashedFiles, read_description, read_listing
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.remote.deploy.listing import Listing


@contextmanager
def reading_host(
    workspace: Workspace, spec: str, *, as_is: bool = False, known: Files | None = None
) -> Iterator[SourcePackage]:
    """Read the package on the host `spec`, fetching only what `known`, the snapshot's base, lacks.

    If the host's package equals `known`, the result's `files` is `known` and RECORD may be missing.
    """
    host = find_host(workspace, spec)
    origin = host.python if host.is_local and host.python else spec
    lock = Lock.read(workspace.snapshot) if known else None
    ours = Inside(known, SGLANG) if known else None
    have = memo.hash_base(workspace, ours, lock.content_hash) if ours and lock else {}
    with connect(host) as connection:
        version, python, metadata = read_description(connection)
        fingerprint = connection.call(description.fingerprint)
        # A host whose files have not been touched gives what it gave last time.
        name, key = f"pull-{manifest.sha256(origin.encode())[:16]}", f"{fingerprint} {as_is}"
        last = memo.recall(workspace, name, key) if fingerprint else None
        if known and last and last["gave"] == _digest(have):
            _warn(last["warning"])
            yield SourcePackage(known, version, origin, metadata)
            return
        listing = read_listing(connection)
        entries = _entries(listing, as_is)
        local = {digest: path for path, (digest, _) in have.items()}
        lacking = {path: digest for path, (digest, _) in entries.items() if digest not in local}
        download = Download(connection, listing, lacking.values(), workspace.state)
        lost = {path: digest for path, digest in lacking.items() if digest not in download}
        from_wheel = _from_wheel(spec, version, python, lost, entries) if lost else {}
        warning = _differences(spec, listing, as_is)
        _warn(warning)
        memo.keep(workspace, name, key, {"gave": _digest(entries), "warning": warning})

        def read(digest: str) -> bytes:
            if ours and digest in local and (file := ours.get(local[digest])):
                return file.data
            return from_wheel[digest] if digest in from_wheel else download.read(digest)

        metadata |= {"RECORD": listing.record} if listing.record else {}
        files = (
            known if known and entries == have else Installed(HashedFiles(entries, read), SGLANG)
        )
        yield SourcePackage(files, version, origin, metadata)
        download.finish()


def _entries(listing: Listing, as_is: bool) -> Entries:
    if as_is:
        return {path: (d, path in listing.executable) for path, d in sorted(listing.files.items())}
    return {
        path: (
            digest,
            listing.stored.get(digest, False)
            if path in listing.deployed
            else path in listing.executable,
        )
        for path, digest in sorted(listing.pristine.items())
    }


def _digest(entries: Entries) -> str:
    return manifest.sha256(json.dumps(entries, sort_keys=True).encode())


def _from_wheel(
    spec: str, version: str, python: str, lost: Mapping[str, str], entries: Entries
) -> dict[str, bytes]:
    """The originals of the `lost` files, by hash. Their modes in `entries` become the wheel's."""
    from patchkit import wheels

    try:
        # Any wheel of the release will do for sources, and ours may be in the cache.
        for_python = python if any(map(manifest.is_compiled, lost)) else None
        wheel = wheels.Wheel(wheels.fetch(version, for_python))
    except PatchkitError as error:
        raise _no_originals(spec, list(lost), error.message.splitlines()[0].rstrip(":")) from error
    found = {}
    for path, digest in lost.items():
        if (file := wheel.get(SGLANG.path(path))) and manifest.sha256(file.data) == digest:
            found[digest] = file.data
            entries[path] = (digest, file.executable)
    if unmatched := [path for path, digest in lost.items() if digest not in found]:
        raise _no_originals(spec, unmatched, f"the wheel of {version} holds other bytes")
    return found


def _no_originals(spec: str, paths: list[str], reason: str) -> Refused:
    return Refused(
        f"on {spec} these files differ from RECORD, and their originals are unavailable "
        f"({reason})\n{printable(indent(paths))}",
        "nothing was changed. `--as-is` takes the files as they are, edits included; or pull "
        "from the wheel that was installed there.",
    )


def _differences(spec: str, listing: Listing, as_is: bool) -> str:
    differing = manifest.differences(listing.pristine, listing.files)
    if not differing:
        return ""
    pushed = f"deployed ({', '.join(listing.series)})"
    lines = {
        path: pushed if listing.deployed.get(path, "") == listing.files.get(path) else kind
        for path, kind in differing.items()
    }
    by_hand_first = sorted(lines, key=lambda path: lines[path] == pushed)
    outcome = "takes them as they are" if as_is else "holds the originals"
    reference = "RECORD" if listing.record else "the checkout as it was"
    listed = indent(f"{lines[path]}: {path}" for path in by_hand_first)
    return printable(
        f"on {spec} these files differ from {reference}; the snapshot {outcome}\n{listed}"
    )


def _warn(text: str) -> None:
    if text:
        progress.warn(text)
