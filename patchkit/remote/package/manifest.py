"""Which files a package holds, and their hashes."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import stat
import typing
from collections.abc import Mapping
from pathlib import Path

from patchkit.errors import BadInput
from patchkit.remote.limits import check_size
from patchkit.remote.package.walk import files_in

Manifest = typing.Dict[str, str]  # noqa: UP006 - discovery imports this on Python 3.8.
"""SHA-256 in hex, by path inside the package."""

_COMPILED = re.compile(r"\.so(\.\d+)*$")


def is_compiled(path: str) -> bool:
    """These differ between the wheels for different Pythons, in name and in content."""
    return ".so" in path and _COMPILED.search(path) is not None


def walk(package: Path) -> dict[str, os.stat_result]:
    return {path: entry.stat() for path, entry in files_in(package)}


def scan(package: Path) -> Manifest:
    """All but the compiled files. A second scan reads only those that were touched since."""
    return {
        path: digest
        for path, info in walk(package).items()
        if not is_compiled(path) and (digest := _hash_once(f"{package}/{path}", stamp(info)))
    }


def stamp(info: os.stat_result) -> tuple[int, ...]:
    """Changes whenever the file does: no write can keep a file's ctime."""
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


@functools.lru_cache(None)
def _hash_once(path: str, stamp: tuple[int, ...]) -> str | None:
    return file_hash(path)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read(path: Path | str) -> bytes | None:
    """None where there is no file."""
    try:
        with open(path, "rb", buffering=0) as stream:
            check_size(path, os.fstat(stream.fileno()).st_size)
            return stream.readall()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def file_hash(path: Path | str) -> str | None:
    """A file over the size limit, such as a core dump, is not read: it matches no content."""
    try:
        data = read(path)
    except BadInput:
        return "0" * 64
    return None if data is None else sha256(data)


def is_executable(info: os.stat_result) -> bool:
    return bool(info.st_mode & stat.S_IXUSR)


def portable(manifest: Mapping[str, str]) -> Manifest:
    """The part of a manifest that is the same for every Python."""
    return {path: digest for path, digest in manifest.items() if not is_compiled(path)}


def summary(manifest: Mapping[str, str]) -> str:
    """One hash for a whole manifest, so that equal ones need not travel."""
    lines = (f"{path}\0{digest}\n" for path, digest in sorted(portable(manifest).items()))
    return sha256(os.fsencode("".join(lines)))


def differences(expected: Mapping[str, str], found: Mapping[str, str]) -> dict[str, str]:
    """Each path that differs: "edited", "added" or "missing"."""
    return {
        path: "added" if path not in expected else "edited" if path in found else "missing"
        for path in sorted({path for path, _ in expected.items() ^ found.items()})
    }


def overlaid(manifest: Mapping[str, str], changes: Mapping[str, str | None]) -> Manifest:
    return {path: digest for path, digest in {**manifest, **changes}.items() if digest}
