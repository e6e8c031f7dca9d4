"""Swap a folder in one atomic step for its twin: a copy made of hard links, then changed."""

import errno
import os
import shutil
from pathlib import Path

from patchkit.remote.site.disk import Rights

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def make_twin(folder: Path | str, twin: Path | str) -> None:
    """Copy a folder tree, with hard links to the same files. Raises OSError if it cannot."""
    os.mkdir(twin)
    rights = Rights.of(folder)
    if os.stat(folder).st_dev != os.stat(twin).st_dev:
        raise OSError(errno.EXDEV, "a mount lies in the package", str(folder))
    if not rights.may_give():
        raise OSError(errno.EPERM, "a folder would change its owner", str(folder))
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                make_twin(entry.path, f"{twin}/{entry.name}")
            else:
                os.link(entry.path, f"{twin}/{entry.name}", follow_symlinks=False)
    rights.give(twin)
    shutil.copystat(folder, twin)  # ACLs and security labels too.


def exchange(one: Path, other: Path) -> None:
    """Swap two folders atomically with renameat2(2).

    NFS lacks that, and so do the lower layers of a container's overlay.
    """
    try:
        import ctypes

        renameat2 = ctypes.CDLL(None, use_errno=True).renameat2
    except (ImportError, AttributeError):
        raise OSError(errno.ENOSYS, "renameat2 is not available") from None
    if renameat2(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(other))
