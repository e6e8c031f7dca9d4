"""Convert what earlier releases stored in a workspace. A host's state is converted in `remote/`.

What belongs to this machine is converted on disk, by `migrate`. What people keep in git is
converted as it is read, so that no command changes their files unasked.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchkit import progress
from patchkit.diffs import apply_diff
from patchkit.errors import BadInput, Refused
from patchkit.files import PARTIAL, File, FolderFiles, Overlay, write_atomically
from patchkit.patch_import.decoding import decode
from patchkit.patch_import.locating import locate
from patchkit.patch_import.symlinks import Symlinks
from patchkit.snapshot import Lock, Snapshot, exclusive, parking, transaction, upgrade_journal
from patchkit.snapshot.lock import NAME
from patchkit.snapshot.repository import OWN, Repository
from patchkit.snapshot.transaction import recover
from patchkit.workspace import Workspace


def migrate(workspace: Workspace) -> None:
    """Convert an upgrade in progress, and settle what a killed command has left."""
    with suppress(Refused):  # Another command is at work, and has done all this.
        recover(workspace)
    previous = workspace.snapshot / ".previous"
    pending = workspace.snapshot / "tree/.git/refs/tags/pending"
    if previous.exists() or _is_pending(workspace, pending) or _has_phased_upgrade(workspace):
        with exclusive(workspace):
            _settle_pull(workspace, previous)
            _convert_upgrade(workspace)
            # `apply` made this tag, wrote the files, and then moved `applied`.
            if pending.exists():
                for leftover in (workspace.snapshot / "tree").rglob(PARTIAL):
                    leftover.unlink()
                Snapshot.open(workspace).return_to("pending")


def _is_pending(workspace: Workspace, tag: Path) -> bool:
    """The user may have a tag of that name too."""
    git = Repository(workspace.snapshot / "tree")
    return tag.exists() and b'{"format"' in git.run("tag", "--list", "-n", "pending")


def _settle_pull(workspace: Workspace, previous: Path) -> None:
    """`pull` moved the old tree to `previous`, moved a new one in, and then wrote the lock."""
    tree, doomed = workspace.snapshot / "tree", workspace.snapshot / ".incoming"
    if previous.exists() and tree.exists():
        committed = Lock.read(tree / OWN) == Lock.read(workspace.snapshot)
        (previous if committed else tree).rename(doomed)
        shutil.rmtree(doomed)
    if previous.exists():
        previous.rename(tree)


def _has_phased_upgrade(workspace: Workspace) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return "phase" in json.loads(upgrade_journal(workspace).read_bytes())
    return False


def _convert_upgrade(workspace: Workspace) -> None:
    """The first release's upgrade went through phases, and could be killed in any of them."""
    if not _has_phased_upgrade(workspace):
        return
    path = upgrade_journal(workspace)
    journal, aside = json.loads(path.read_bytes()), Workspace(path.parent)
    phase, old = journal.pop("phase"), Snapshot.open(aside)
    if phase == "aborting":
        _finish_abort(workspace, old)
    with transaction(workspace) as current:
        listings = journal.pop("listings")
        for name, manifest in journal.pop("manifests").items():  # It was adding variants to these.
            folder = workspace.patches / name
            if manifest is not None:
                current.write(folder / "series.toml", File(manifest.encode("latin-1")))
            for file in FolderFiles(folder).paths() if folder.exists() else ():
                if file not in listings[name] and (manifest is None or file.startswith("diffs/")):
                    current.write(folder / file, None)
        with suppress(BadInput):  # `--abort` mends a damaged tree.
            # It gave the tree a new repository, unrelated to the old one.
            parking.take_repository(Snapshot.open(workspace), old)
        if phase != "switched" and Lock.read(workspace.snapshot / "tree" / OWN) == old.lock:
            origin = None if phase == "aborting" else journal["origin"]
            killed = {
                "origin": origin,
                "as_is": journal["as_is"],
                "old_base": old.lock.content_hash,
            }
            current.write(
                workspace.state / "upgrade-attempt.json", File(json.dumps(killed).encode())
            )
            current.write(path, None)
        else:
            current.write(path, File(json.dumps(journal).encode()))


def _finish_abort(workspace: Workspace, old: Snapshot) -> None:
    """`--abort` deleted the tree and then copied the parked one back, so either may be partial."""
    if (tree := workspace.snapshot / "tree").exists():
        kept = shutil.move(tree, tempfile.mkdtemp(prefix="aborted-", dir=workspace.state))
        progress.warn(
            f"an interrupted `upgrade --abort` is finished; the tree it left is in {kept}"
        )
    shutil.copytree(old.root, tree, symlinks=True)
    write_atomically(workspace.snapshot / NAME, (old.workspace.snapshot / NAME).read_bytes())


def receipt(
    fields: dict[str, Any], path: Path, tests: Iterable[Path], tests_hash: str
) -> dict[str, Any]:
    """The first release did not hash the tests. Its receipt holds until one of them is written."""
    if fields.get("tests_hash") is None:
        written = path.stat().st_mtime_ns
        if all(test.stat().st_mtime_ns <= written for test in tests):
            return {"flags": [], **fields, "tests_hash": tests_hash}
    return fields


def imported_patch(entry: dict[str, str], number: int, workspace: Workspace) -> dict[str, str]:
    """Format 1 of imported.toml kept only a folder's last two names, which vendors can share.

    That is the folder's origin if the workspace holds it there. Any other is unknown.
    """
    if number > 1:
        return entry
    is_here = "/" in entry["origin"] and os.path.isdir(workspace.root / entry["origin"])
    return entry | {"origin": f"{entry['origin']}/" if is_here else ""}


def diff_reader(series_format: int) -> Callable[[bytes, Overlay], None]:
    """In a series of format 1, a step's diff could have any form that `import` reads."""
    return _apply_any_patch if series_format == 1 else apply_diff


def _apply_any_patch(data: bytes, tree: Overlay) -> None:
    commits = enumerate(decode(data))
    parts, outside = locate([replace(p, commit=n) for n, c in commits for p in c.parts], tree)
    if outside or not parts:
        raise BadInput(
            f"{outside[0]} is outside the package" if outside else "the diff holds no change",
            "`patchkit import` stores only the parts of a patch that are inside the package.",
        )
    tree.update(Symlinks().apply(parts, tree))
