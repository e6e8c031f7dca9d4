"""Change the series, the lock and the tree atomically, with an undo log.

Before a file or a tag changes, a log in `.patchkit/undo/` notes how to put it back. Deleting the
log commits the change. If the command fails or is killed, it or the next one plays the log back.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from patchkit import progress
from patchkit.errors import BadInput, Refused
from patchkit.files import PARTIAL, File, FolderFiles, write_atomically, write_changes
from patchkit.remote.site.bytecode import caches_of
from patchkit.snapshot.head import check_out_applied
from patchkit.snapshot.lock import Lock
from patchkit.snapshot.repository import OWN, Repository
from patchkit.workspace import Workspace

_held: set[Path] = set()
_open: dict[Path, Transaction] = {}


class Transaction:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._folder = _undo_folder(workspace)
        self._originals: dict[Path, Path] = {}
        self._guarded: dict[Path, tuple[int, int]] = {}

    def write(self, path: Path, file: File | None) -> None:
        """Write a file or, given None, delete it."""
        self._prepare(path, file)
        if file is None:
            path.unlink(missing_ok=True)
        else:
            write_atomically(path, file.data, executable=file.executable)

    def replace(self, folder: Path, name: str, old: File | None, new: File | None) -> None:
        """Change a package's file from `old` to `new`. Refuses if someone has edited it."""
        if new and (folder / name).is_dir():
            raise Refused(
                f"{folder / name} is a folder of yours, where this command would write a file",
                "nothing was changed. Move the folder away, then run the command again.",
            )
        original = self._prepare(folder / name, new)
        with suppress(FileNotFoundError):
            # `upgrade` replaces a file twice, and an edit since the first time still counts.
            self._guarded.setdefault(folder / name, _stamp(original))
        if _read(folder / name) not in (old, new):
            raise _edited(folder / name)
        _drop_bytecode(folder / name)
        write_changes(folder, {name: new})

    def remember_tags(self, tags: dict[str, str]) -> None:
        """Note the object id of each of the tree's tags, before they move."""
        self._log(tags=tags)

    def check_out_applied(self, git: Repository) -> None:
        self._log(head=True)
        check_out_applied(git)

    def _prepare(self, path: Path, file: File | None) -> Path:
        """Back the file up with a hard link, and log what will replace it."""
        if path not in self._originals:
            self._folder.mkdir(exist_ok=True)
            self._originals[path] = self._folder / str(len(self._originals))
            if path.is_file() or path.is_symlink():
                link_or_copy(path, self._originals[path])
        self._log(
            path=os.path.relpath(path, self._workspace.root),
            original=self._originals[path].name if os.path.lexists(self._originals[path]) else None,
            new_folders=next(n for n, parent in enumerate(path.parents) if parent.is_dir()),
            written=_digest(file),
        )
        return self._originals[path]

    def _log(self, **entry: object) -> None:
        self._folder.mkdir(exist_ok=True)
        with (self._folder / "log").open("a") as log:
            log.write(json.dumps(entry) + "\n")

    def _commit(self) -> None:
        # An editor that had a file open has written to the original, which the log still holds.
        for path, stamp in self._guarded.items():
            if _stamp(self._originals[path]) != stamp:
                raise _edited(path)
        _discard_log(self._folder)


@contextmanager
def transaction(workspace: Workspace) -> Iterator[Transaction]:
    """Commit all that the block writes, or none of it. A nested transaction joins the outer one."""
    if workspace.root in _open:
        yield _open[workspace.root]
        return
    with exclusive(workspace):
        _open[workspace.root] = current = Transaction(workspace)
        try:
            yield current
            current._commit()
        except BaseException:
            _undo(workspace)
            raise
        finally:
            del _open[workspace.root]


@contextmanager
def exclusive(workspace: Workspace) -> Iterator[None]:
    """Keep other patchkit commands from changing the workspace. May be nested."""
    path = workspace.state / "snapshot.lock"
    if path in _held:
        yield
        return
    if is_bisected_by_another(workspace):
        raise Refused(f"`patchkit bisect` is using {workspace.snapshot}", "wait for it to end.")
    with _holding(path, workspace):
        _clean_up_after_a_kill(workspace)
        yield


@contextmanager
def bisecting(workspace: Workspace) -> Iterator[None]:
    """Like `exclusive`, but other commands can tell that the tree is safe to read."""
    with _holding(workspace.state / "bisect.lock", workspace):
        yield


def is_bisected_by_another(workspace: Workspace) -> bool:
    return not is_bisected_here(workspace) and _is_locked(workspace.state / "bisect.lock")


def is_bisected_here(workspace: Workspace) -> bool:
    return workspace.state / "bisect.lock" in _held


def recover(workspace: Workspace) -> None:
    """Undo what a killed command left half done. Refuses while a live one is writing."""
    if _undo_folder(workspace).exists() or (workspace.snapshot / ".previous").exists():
        with exclusive(workspace):
            pass


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-link a file, or copy it. A link is enough: patchkit and git never write in place."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


@contextmanager
def _holding(path: Path, workspace: Workspace) -> Iterator[None]:
    with path.open("w") as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise Refused(
                f"another patchkit command is changing {workspace.snapshot}", "wait for it to end."
            ) from error
        _held.add(path)
        try:
            yield
        finally:
            _held.discard(path)


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as handle:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _clean_up_after_a_kill(workspace: Workspace) -> None:
    folder = workspace.snapshot
    tree, previous, incoming = folder / "tree", folder / ".previous", folder / ".incoming"
    if incoming.exists():
        shutil.rmtree(incoming)
    if previous.exists():  # The first release's `pull` swapped whole trees, then wrote the lock.
        if tree.exists():
            committed = Lock.read(tree / OWN) == Lock.read(folder)
            (previous if committed else tree).rename(incoming)
            shutil.rmtree(incoming)
        if previous.exists():
            previous.rename(tree)
    Repository(tree).remove_stale_locks()
    if (_undo_folder(workspace) / "log").exists():
        progress.warn("an earlier command was interrupted, and what it had changed is put back")
    _undo(workspace)


def _undo(workspace: Workspace) -> None:
    """Roll back what the undo log lists. Safe to repeat."""
    folder, tree = _undo_folder(workspace), workspace.snapshot / "tree"
    lines = (folder / "log").read_text().split("\n")[:-1] if (folder / "log").exists() else []
    entries = [json.loads(line) for line in lines]
    _undo_writes(workspace, [entry for entry in entries if "path" in entry])
    if (tags := next((e["tags"] for e in entries if "tags" in e), None)) and tree.exists():
        git = Repository(tree)
        git.remove_stale_locks()
        git.set_tags(tags)
        if any("head" in entry for entry in entries):
            check_out_applied(git)
    _discard_log(folder)


def _undo_writes(workspace: Workspace, entries: list[dict[str, Any]]) -> None:
    """Restore the logged files, except any that someone has edited since they were written."""
    first: dict[Path, dict[str, Any]] = {}
    ours: set[Path] = set()
    for entry in entries:
        path = Path(os.path.normpath(workspace.root / entry["path"]))
        first.setdefault(path, entry)
        with suppress(BadInput):  # Too large to be ours.
            ours |= {path} if _digest(_read(path)) == entry["written"] else set()
    for folder in {path.parent for path in first}:
        for leftover in folder.glob(PARTIAL):
            leftover.unlink()
    originals = {
        path: _undo_folder(workspace) / entry["original"]
        for path, entry in first.items()
        if entry["original"]
    }
    # An edited series.toml may name the new files beside it, so those stay too.
    edited = [
        path.parent
        for path in first.keys() - ours
        if path.name == "series.toml" and _was_replaced(path, originals.get(path))
    ]
    for path, entry in reversed(first.items()):
        if path in ours and path in originals and os.path.lexists(originals[path]):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(originals[path], path)
        elif path in ours and path not in originals and not any(map(path.is_relative_to, edited)):
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                path.unlink()
        with suppress(OSError):
            for parent in path.parents[: entry["new_folders"]]:
                with suppress(FileNotFoundError):
                    parent.rmdir()


def _drop_bytecode(source: Path) -> None:
    """Python would keep using it for a new file of the same size, written in the same second."""
    for cache in caches_of(source):
        cache.unlink(missing_ok=True)
        with suppress(OSError):
            cache.parent.rmdir()


def _was_replaced(path: Path, original: Path | None) -> bool:
    if original is None:
        return path.exists()
    return original.exists() and _read(original) != _read(path)


def _discard_log(folder: Path) -> None:
    if folder.exists():
        (folder / "log").unlink(missing_ok=True)
        shutil.rmtree(folder)


def _undo_folder(workspace: Workspace) -> Path:
    return workspace.root / ".patchkit" / "undo"


def _read(path: Path) -> File | None:
    return FolderFiles(path.parent).get(path.name)


def _digest(file: File | None) -> str | None:
    return f"{hashlib.sha256(file.data).hexdigest()} {file.executable}" if file else None


def _stamp(path: Path) -> tuple[int, int]:
    info = path.lstat()
    return info.st_size, info.st_mtime_ns


def _edited(path: Path) -> Refused:
    return Refused(
        f"{path} holds an edit that this command would have overwritten",
        "nothing was changed. `patchkit save` keeps the edit, or move the file away; then run "
        "the command again.",
    )
