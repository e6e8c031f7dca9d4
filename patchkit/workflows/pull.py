"""pull: snapshot the whole package from a SOURCE."""

from __future__ import annotations

from dataclasses import dataclass

from patchkit.errors import BadInput, Refused
from patchkit.files import Files, Source
from patchkit.snapshot import Lock, Snapshot, exclusive, replace_snapshot, require_no_upgrade
from patchkit.workflows.source import streaming_source
from patchkit.workspace import Workspace


@dataclass(frozen=True)
class Pulled:
    version: str
    origin: str
    content_hash: str
    files: int
    changed: bool
    removed: tuple[str, ...] = ()
    """Series that were applied to the snapshot that this one replaced."""


def pull(workspace: Workspace, spec: str | None, *, as_is: bool = False) -> Pulled:
    """Snapshot `spec`, or else restore what the lock names. The same package changes nothing."""
    wanted = None if spec is not None else Lock.read(workspace.snapshot)
    if spec is None and wanted is None:
        raise BadInput(
            "there is no snapshot/lock.toml to restore",
            "name a source, as in `patchkit pull --from ct129` or `--from pypi:0.5.11`.",
        )
    with exclusive(workspace):
        require_no_upgrade(workspace)
        old = Snapshot.find(workspace)
        if old is None and any((workspace.snapshot / "tree").glob("*")):
            raise Refused("snapshot/tree holds files that patchkit did not pull", "move it away.")
        if old and wanted and old.lock.content_hash == wanted.content_hash:
            return _result(wanted, old.base(), changed=False)
        with streaming_source(  # git stores each file while the next ones travel.
            workspace,
            wanted.origin if wanted else spec or "",
            as_is=as_is,
            known=old.base() if old else None,
            python=wanted.python if wanted else None,
        ) as source:
            return _take(workspace, source, old, wanted)


def _take(
    workspace: Workspace, source: Source, old: Snapshot | None, wanted: Lock | None
) -> Pulled:
    if old and not wanted and old.lock.version == source.version and old.holds(source.files):
        old.relock(source.origin, source.python, source.metadata)
        return _result(old.lock, source.files, changed=False)
    if old:
        old.require_saved()
    lock = replace_snapshot(
        workspace,
        source.files,
        version=source.version,
        origin=source.origin,
        metadata=source.metadata,
        python=source.python,
        expected_hash=wanted.content_hash if wanted else None,
    )
    return _result(lock, source.files, changed=True, removed=old.record.series if old else ())


def _result(lock: Lock, files: Files, *, changed: bool, removed: tuple[str, ...] = ()) -> Pulled:
    count = len(files.paths())
    return Pulled(lock.version, lock.origin, lock.content_hash, count, changed, removed)
