"""The verified tree, in the form in which a host is offered it."""

from __future__ import annotations

from dataclasses import dataclass

from patchkit.files import File
from patchkit.hosts.memo import hash_base
from patchkit.remote.deploy.compatibility import Release
from patchkit.remote.deploy.store import Content, DeployedFile
from patchkit.remote.package import manifest
from patchkit.series import find
from patchkit.snapshot import Snapshot
from patchkit.workflows.verify.gate import require_verified
from patchkit.workflows.verify.receipts import CPU_DOES_NOT_SHOW
from patchkit.workspace import Workspace


@dataclass(frozen=True)
class Offer:
    """`contents` holds both sides of every changed file, by hash. Few of them need travel."""

    release: Release
    contents: dict[str, bytes]
    manifest: dict[str, str]


def make_offer(workspace: Workspace, *, skip_launch: bool) -> Offer:
    """Refuses a tree that has unsaved edits, or that lacks the receipt it needs."""
    snapshot = Snapshot.open(workspace)
    receipt = require_verified(workspace, snapshot, skip_launch=skip_launch)
    head = snapshot.head()
    contents = {}

    def content(file: File | None) -> Content | None:
        if file is None:
            return None
        digest = manifest.sha256(file.data)
        contents[digest] = file.data
        return Content(sha256=digest, executable=file.executable)

    files = {
        path: DeployedFile(new=content(file), original=content(head.base.get(path)), rights=None)
        for path, file in head.changes.items()
    }
    unproven = None
    if not receipt.launched:
        unproven = "this tree has never been launched"
    elif receipt.device != "cuda":
        unproven = f"this tree was launched only on a CPU, which does not show {CPU_DOES_NOT_SHOW}"
    base = {
        path: entry[0]
        for path, entry in hash_base(workspace, head.base, snapshot.lock.content_hash).items()
    }
    release = Release(
        version=snapshot.lock.version,
        base=manifest.summary(base),
        tree=receipt.tree_id,
        series=snapshot.applied(),
        enabled_by=_enabling_flags(workspace, snapshot.applied()),
        files=files,
        unproven=unproven,
    )
    return Offer(release, contents, base)


def _enabling_flags(workspace: Workspace, names: list[str]) -> dict[str, str]:
    return {name: flags for name in names if (flags := find(workspace, name).enabled_by)}
