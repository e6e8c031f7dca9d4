"""status and diff: what is pulled, applied, edited and verified."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchkit.errors import BadInput
from patchkit.files import Changes, Files, Overlay, package_path
from patchkit.series import fingerprint, resolve
from patchkit.snapshot import AppliedStep, Lock, Snapshot, is_upgrading
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.workflows.verify.receipts import Receipt


@dataclass(frozen=True)
class Status:
    version: str
    origin: str
    content_hash: str
    tree: str
    series: tuple[str, ...]
    steps: tuple[AppliedStep, ...]
    edits: dict[str, str]
    """"added", "deleted" or "modified", by path."""
    verified: Receipt | None
    notes: list[str]


def status(workspace: Workspace) -> Status:
    from patchkit.workflows.verify import receipts

    snapshot = Snapshot.open(workspace)
    lock, record, edits, tree_id = (
        snapshot.lock,
        snapshot.record,
        snapshot.edits(),
        snapshot.tree_id,
    )
    notes = []
    if upgrading := is_upgrading(workspace):
        notes.append("an upgrade has stopped; `patchkit upgrade --continue` or `--abort` ends it")
    if (named := Lock.read(workspace.snapshot)) and named.content_hash != lock.content_hash:
        notes.append(f"snapshot/lock.toml names {named.origin}; `patchkit pull` restores that")
    try:
        series = resolve(workspace, record.series) if record.series else None
        if series and not upgrading and fingerprint(series) != record.fingerprint:
            notes.append(
                "the series changed after it was applied; `patchkit apply` rebuilds the tree"
            )
    except BadInput as error:
        notes.append(error.message)
    return Status(
        lock.version,
        lock.origin,
        lock.content_hash,
        tree_id,
        record.series,
        record.steps,
        kinds_of(edits, snapshot.head()) if edits else {},
        None if edits else receipts.find(workspace, tree_id),
        notes,
    )


def difference(
    workspace: Workspace, paths: Sequence[str], *, unsaved: bool
) -> tuple[Files, Changes]:
    """The working files against the base or, if `unsaved`, against the applied tree."""
    snapshot = Snapshot.open(workspace)
    head = snapshot.head()
    tree = Overlay(head) if unsaved else head
    tree.update(snapshot.edits())
    prefixes = [f"{package_path(path)}/".lstrip("/") for path in paths]
    for path, prefix in zip(paths, prefixes, strict=True):
        if not any(f"{known}/".startswith(prefix) for known in (*tree.changes, *tree.paths())):
            raise BadInput(f"the package has no {path}", "write it like srt/server_args.py.")
    wanted = tuple(prefixes) or ("",)
    return tree.base, {p: f for p, f in sorted(tree.changes.items()) if f"{p}/".startswith(wanted)}


def kinds_of(changes: Changes, before: Files) -> dict[str, str]:
    return {
        path: "deleted" if file is None else "modified" if before.get(path) else "added"
        for path, file in changes.items()
    }
