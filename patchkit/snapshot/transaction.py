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
from patchkit.files import (
    PARTIAL,
    File,
    FolderFiles,
    check_not_linked,
    drop_empty_folders,
    link_or_copy,
    readers_of,
    write_atomically,
)
from patchkit.remote.deploy.exchange import exchange
from patchkit.remote.site.bytecode import caches_of
from patchkit.snapshot.head import check_out_applied
from patchkit.snapshot.repository import Repository
from patchkit.workspace import Workspace

_held: set[Path] = set()
_open: dict[Path, Transaction] = {}


class Transaction:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._folder = _undo_folder(workspace)
        self._taken: list[tuple[Path, Path, tuple[int, int]]] = []

    def write(self, path: Path, file: File | None) -> None:
        """Write a file or, given None, delete it."""
        self.replace(path, _read(path), file)

    def replace(self, path: Path, old: File | None, new: File | None) -> None:
        """Change a file from `old` to `new`. Refuses if someone has edited it.

        Nothing is renamed over the file, since an editor may save at that very moment. The two
        versions swap places, or else the old one leaves first and the new one takes the free name.
        """
        if new and path.is_dir():
            raise Refused(
                f"{path} is a folder of yours, where this command would write a file",
                "nothing was changed. Move the folder away, then run the command again.",
            )
        seen = _stamp(path) if path.is_file() or path.is_symlink() else None
        if (found := _read(path)) not in (old, new):
            raise _edited(path)
        original, readers = self._folder / str(len(self._taken)), readers_of(path)
        self._log(
            path=os.path.relpath(path, self._workspace.root),
            original=original.name if seen else None,
            new_folders=next(n for n, parent in enumerate(path.parents) if parent.is_dir()),
            found=_digest(found),  # Until the swap, `original` holds the new version.
            written=_digest(new),
        )
        _drop_bytecode(path)
        if seen:
            self._taken.append((path, original, seen))
            if new:
                write_atomically(original, new.data, executable=new.executable, readers=readers)
                with suppress(OSError):  # Only Linux can, and not on every file system.
                    return exchange(original, path)
            shutil.move(path, original)
        try:
            if new:
                write_atomically(
                    path, new.data, executable=new.executable, readers=readers, overwrite=False
                )
        except FileExistsError:
            raise _edited(path) from None

    def replace_in(self, root: Path, name: str, old: File | None, new: File | None) -> None:
        """`replace` a file of the tree at `root`, and drop the folders that this leaves empty."""
        check_not_linked(root, name)
        self.replace(root / name, old, new)
        drop_empty_folders(root / parent for parent in Path(name).parents[:-1])

    def remember_tags(self, tags: dict[str, str]) -> None:
        """Note the object id of each of the tree's tags, before they move."""
        self._log(tags=tags)

    def check_out_applied(self, git: Repository) -> None:
        self._log(head=True)
        check_out_applied(git)

    def _log(self, **entry: object) -> None:
        self._folder.mkdir(exist_ok=True)
        with (self._folder / "log").open("a") as log:
            log.write(json.dumps(entry) + "\n")

    def _commit(self) -> None:
        # An editor has saved just before the file was moved, or had it open and has saved since.
        for path, original, seen in self._taken:
            if _stamp(original) != seen:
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
    if _undo_folder(workspace).exists():
        with exclusive(workspace):
            pass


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
    shutil.rmtree(workspace.snapshot / ".incoming", ignore_errors=True)
    Repository(workspace.snapshot / "tree").remove_stale_locks()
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
    folder, edited_series = _undo_folder(workspace), list[Path]()
    paths = [Path(os.path.normpath(workspace.root / entry["path"])) for entry in entries]
    for parent in {path.parent for path in paths}:
        for leftover in parent.glob(PARTIAL):
            leftover.unlink()
    for path in {path for path in paths if path.name == "series.toml"}:
        own = [entry for entry, other in zip(entries, paths, strict=True) if other == path]
        known = [_digest_at(folder / (entry["original"] or "none")) for entry in own]
        known += [entry.get(side) for entry in own for side in ("found", "written")]
        if _digest_at(path) not in (None, *known):
            edited_series.append(path.parent)  # It may name the new files beside it: they stay.
    for path, entry in zip(paths[::-1], entries[::-1], strict=True):
        if entry["original"] and os.path.lexists(folder / entry["original"]):
            _put_back(path, entry["written"], folder / entry["original"], folder)
        elif not entry["original"] and not any(map(path.is_relative_to, edited_series)):
            _put_back(path, entry["written"], None, folder)
        drop_empty_folders(path.parents[: entry["new_folders"]])


def _put_back(path: Path, written: str | None, original: Path | None, folder: Path) -> None:
    if path.is_dir() or _digest_at(path) not in (written, None):
        return
    if path.is_file():
        (taken := folder / "undone").unlink(missing_ok=True)
        shutil.move(path, taken)
        if _digest_at(taken) != written:  # An editor has saved at this very moment.
            original = taken
    if original:
        with suppress(FileExistsError, NotADirectoryError):
            path.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(original, path)


def _drop_bytecode(source: Path) -> None:
    """Python would keep using it for a new file of the same size, written in the same second."""
    for cache in caches_of(source) if source.suffix == ".py" else ():
        cache.unlink(missing_ok=True)
        drop_empty_folders([cache.parent])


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


def _digest_at(path: Path) -> str | None:
    try:
        return _digest(_read(path))
    except BadInput:
        return "too large to be ours"


def _stamp(path: Path) -> tuple[int, int]:
    info = path.lstat()
    return info.st_size, info.st_mtime_ns


def _edited(path: Path) -> Refused:
    return Refused(
        f"{path} holds an edit that this command would have overwritten",
        "nothing was changed. `patchkit save` keeps the edit, or move the file away; then run "
        "the command again.",
    )
