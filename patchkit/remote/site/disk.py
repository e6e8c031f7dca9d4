"""Filesystem steps that never write into an existing file, which may be a hard link."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Rights(NamedTuple):
    """A file's mode and owner."""

    mode: int
    user: int
    group: int

    @classmethod
    def of(cls, path: Path | str) -> Rights:
        info = os.stat(path)
        return cls(stat.S_IMODE(info.st_mode), info.st_uid, info.st_gid)

    @classmethod
    def beside(cls, path: Path) -> Rights:
        """The rights for a new file: its folder's, whatever this login's umask and user are."""
        folder = cls.of(next(parent for parent in path.parents if parent.is_dir()))
        return folder._replace(mode=folder.mode & 0o666)

    def private(self) -> Rights:
        return self._replace(mode=self.mode & ~0o077)

    def with_execute(self, executable: bool) -> Rights:
        plain = self.mode & ~0o111
        return self._replace(mode=plain | (plain & 0o444) >> 2 if executable else plain)

    def give(self, target: Path | str | int) -> None:
        """Set these rights on `target`.

        Only root can change the owner; `may_give` checks that first.
        """
        try:
            os.chown(target, self.user, self.group)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EINVAL):
                raise
            with suppress(OSError):
                os.chown(target, -1, self.group)
        os.chmod(target, self.mode)

    def may_give(self) -> bool:
        me = os.geteuid()
        return me == 0 or (self.user == me and self.group in (os.getegid(), *os.getgroups()))


def create(path: Path, data: bytes, rights: Rights | None = None, *, sync: bool = True) -> None:
    # Private until it has its rights, also if this is cut short.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        stream.write(data)
        stream.flush()
        (rights or Rights.beside(path)).give(stream.fileno())
        if sync:
            os.fsync(stream.fileno())


def write(path: Path, data: bytes, rights: Rights | None = None, *, sync: bool = True) -> None:
    """Write `path` atomically."""
    make_folders(path.parent)
    partial = _partial(path)
    remove(partial)
    create(partial, data, rights, sync=sync)
    os.rename(partial, path)


def duplicate(source: Path, target: Path) -> None:
    """Hard-link `source` to `target`, or copy it if `target` is on another mount."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP):
            raise
        shutil.copy2(source, target, follow_symlinks=False)
        if not source.is_symlink():
            Rights.of(source).give(target)


def place(source: Path, target: Path) -> None:
    """Put `source` at `target` in one step, and keep `source`."""
    make_folders(target.parent)
    partial = _partial(target)
    remove(partial)
    if not same_file(source, target):
        duplicate(source, partial)
        os.rename(partial, target)


def forget_partial(path: Path) -> None:
    """Remove what a `place` or a `write` that was cut short left beside `path`."""
    remove(_partial(path))


def _partial(path: Path) -> Path:
    return path.with_name(".patchkit-partial")


def same_file(one: Path, other: Path) -> bool:
    try:
        return os.path.samestat(one.lstat(), other.lstat())
    except OSError:
        return False


def make_folders(folder: Path) -> None:
    """Create a folder and its parents. Each takes its own parent's mode and owner."""
    if not folder.is_dir():
        make_folders(folder.parent)
        os.mkdir(folder)
        Rights.of(folder.parent).give(folder)


def remove(path: Path) -> None:
    # Looking first, since a read-only filesystem refuses even to remove what is not there.
    if path.is_symlink() or path.is_file():
        os.unlink(path)


def remove_tree(folder: Path) -> None:
    for parent, _, _ in os.walk(folder):
        if not os.access(parent, os.W_OK):  # A twin copies the modes of the package's folders.
            os.chmod(parent, 0o700)
    if folder.is_dir():
        shutil.rmtree(folder)


def prune(folder: Path, root: Path) -> None:
    """Remove `folder` and its parents below `root` while they are empty."""
    for candidate in (folder, *folder.parents):
        if candidate == root:
            return
        if candidate.is_dir():
            if os.listdir(candidate):
                return
            os.rmdir(candidate)


def sync_files(paths: Iterable[Path]) -> None:
    for path in paths:
        _sync(path)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # It is gone, or its filesystem cannot.
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
