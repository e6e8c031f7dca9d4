"""Put a new snapshot in the old one's place, so that a crash at any point leaves one of them."""

from __future__ import annotations

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchkit import progress
from patchkit.errors import Refused
from patchkit.files import PACKAGE, File, Files, write_changes
from patchkit.snapshot.history import write_history
from patchkit.snapshot.lock import Lock
from patchkit.snapshot.record import Record
from patchkit.snapshot.sealed import SealedGit
from patchkit.workspace import Workspace

# Below a tree: its own copy of the lock, and its dist-info files.
OWN = Path(".git", "patchkit")
_held: set[Path] = set()


@contextmanager
def exclusive(workspace: Workspace) -> Iterator[None]:
    """Keep other patchkit commands from changing the snapshot. May be nested."""
    folder = workspace.snapshot
    if folder in _held:
        yield
        return
    with (workspace.state / "snapshot.lock").open("w") as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise Refused(
                f"another patchkit command is changing {folder}", "wait for it to end."
            ) from error
        _held.add(folder)
        try:
            _settle(folder)
            yield
        finally:
            _held.discard(folder)


def is_unsettled(workspace: Workspace) -> bool:
    return (workspace.snapshot / ".previous").exists()


def replace_snapshot(
    workspace: Workspace,
    files: Files,
    *,
    version: str,
    origin: str,
    metadata: dict[str, bytes],
    python: str | None = None,
    expected_hash: str | None = None,
) -> Lock:
    """Make `files` the pristine base, with nothing applied. Writing lock.toml commits it."""
    folder = workspace.snapshot
    incoming, tree = folder / ".incoming", folder / "tree"
    with exclusive(workspace):
        try:
            incoming.mkdir(parents=True)
            lock = Lock(version, origin, _build(incoming, files, version), python)
            if expected_hash not in (None, lock.content_hash):
                raise Refused(
                    f"{origin} no longer holds the package that snapshot/lock.toml names",
                    "nothing was changed. Name it with --from to take what it holds now.",
                )
            lock.write(incoming / OWN)
            write_metadata(incoming, metadata)
            if tree.exists():
                _copy_belongings(tree, incoming)
                tree.rename(folder / ".previous")
            incoming.rename(tree)
            lock.write(folder)
        finally:
            _settle(folder)
    return lock


def write_metadata(root: Path, metadata: dict[str, bytes]) -> None:
    write_changes(root / OWN / "metadata", {name: File(data) for name, data in metadata.items()})


def _copy_belongings(tree: Path, incoming: Path) -> None:
    """What the user keeps beside the package, such as notes, is in no series and must stay."""

    def ours(folder: str, names: list[str]) -> list[str]:
        return [".git", PACKAGE] if Path(folder) == tree else []

    shutil.copytree(tree, incoming, symlinks=True, ignore=ours, dirs_exist_ok=True)


def _build(root: Path, files: Files, version: str) -> str:
    repository, paths = SealedGit.create(root), files.paths()
    with progress.task(f"storing sglang {version}", len(paths)) as advance:

        def contents() -> Iterator[tuple[str, File | None]]:
            for path in paths:
                yield path, files.get(path)
                advance(1)

        tags = {"base": Record(), "applied": Record()}
        write_history(repository, None, [(f"sglang {version}\n", contents())], tags)
    repository.run("update-ref", "refs/heads/main", "refs/tags/base^{commit}")
    repository.run("read-tree", "--reset", "-u", "refs/heads/main")
    return "git:" + repository.run("rev-parse", "refs/heads/main^{tree}").decode().strip()


def _settle(folder: Path) -> None:
    """Finish a replacement that was committed, and undo one that was not."""
    tree, previous, incoming = folder / "tree", folder / ".previous", folder / ".incoming"
    if previous.exists():
        if tree.exists() and Lock.read(tree / OWN) == Lock.read(folder):
            previous.rename(incoming)
        else:
            if tree.exists():
                tree.rename(incoming)
            previous.rename(tree)
    if incoming.exists():
        shutil.rmtree(incoming)
