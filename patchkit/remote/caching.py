"""Build a cached folder once, atomically."""

import fcntl
import shutil
from collections.abc import Callable
from pathlib import Path


def cached(
    folder: Path, build: Callable[[Path], object], on_wait: Callable[[], object] | None = None
) -> Path:
    """Return `folder`, first letting `build` fill an empty one if it is not there.

    One process builds at a time, under another name, so an interrupted build is never used.
    """
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(folder.name + ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if on_wait:
                on_wait()
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            partial = folder.with_name(folder.name + ".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
