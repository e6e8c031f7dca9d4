"""Keep a whole snapshot aside while an upgrade replaces it, and put it back."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from patchkit.errors import Refused
from patchkit.files import write_atomically
from patchkit.snapshot.lock import NAME
from patchkit.snapshot.sealed import SealedGit
from patchkit.workspace import Workspace


def upgrade_folder(workspace: Workspace) -> Path:
    """Exists exactly while an upgrade is unfinished."""
    return workspace.root / ".patchkit" / "upgrade"


def is_upgrading(workspace: Workspace) -> bool:
    return upgrade_folder(workspace).exists()


def require_no_upgrade(workspace: Workspace) -> None:
    if is_upgrading(workspace):
        raise Refused(
            "an upgrade is unfinished, so snapshot/tree holds only part of the series",
            "finish it with `patchkit upgrade --continue`, or undo it with `--abort`.",
        )


def park(workspace: Workspace, aside: Workspace) -> None:
    """Give `aside` a copy of the snapshot."""
    source, target = workspace.snapshot, aside.snapshot
    shutil.copytree(source / "tree", target / "tree", symlinks=True, copy_function=_link)
    if (source / NAME).exists():
        shutil.copy2(source / NAME, target / NAME)


def restore(workspace: Workspace, aside: Workspace) -> None:
    """Put the parked snapshot back. Safe to repeat after an interruption."""
    tree, parked = workspace.snapshot / "tree", aside.snapshot / "tree"
    if parked.exists():
        if tree.exists():
            shutil.rmtree(tree)
        shutil.copytree(parked, tree, symlinks=True, copy_function=_link)
    if (aside.snapshot / NAME).exists():
        write_atomically(workspace.snapshot / NAME, (aside.snapshot / NAME).read_bytes())
    # Linking changed each file's ctime, which would make git suspect them all from now on.
    (tree / ".git" / "index.lock").unlink(missing_ok=True)
    SealedGit(tree).run("update-index", "-q", "--refresh")


def _link(source: str, target: str) -> None:
    """patchkit and git replace files rather than write into them, so a link is as good."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
