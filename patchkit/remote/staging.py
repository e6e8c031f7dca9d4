"""Operations that run a program on a staged copy of a tree, leaving the installed one alone."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from patchkit.errors import BadInput
from patchkit.remote.deploy.compatibility import require_version
from patchkit.remote.package import manifest
from patchkit.remote.package.install import PACKAGE
from patchkit.remote.scratch import Scratch
from patchkit.remote.session import Session

TREE = f"tree/{PACKAGE}"


@functools.cache
def _scratch(session: Session) -> Scratch:
    return Scratch(session)


def copy_tree(
    session: Session, files: dict[str, tuple[str, bool]], version: str | None
) -> list[str]:
    """Stage those of `files` (hash, executable) that are installed here. Returns the others."""
    try:
        package = session.install.package
    except BadInput:
        return list(files)
    if version:
        require_version(session, version)
    tree = _scratch(session).folder / TREE
    # The host's own fit its Python. As links they load even where /tmp is mounted noexec.
    for path in filter(manifest.is_compiled, manifest.walk(package)):
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).symlink_to(package / path)
    missing = []
    for path, (digest, executable) in files.items():
        if not manifest.is_compiled(path):
            data = manifest.read(package / path)
            if data is not None and manifest.sha256(data) == digest:
                _write(tree / path, data, executable)
            else:
                missing.append(path)
    return missing


def put(session: Session, files: dict[str, tuple[bytes, bool]]) -> None:
    for path, (data, executable) in files.items():
        _write(_scratch(session).folder / path, data, executable)


def run(session: Session, arguments: list[str], timeout: float) -> Iterator[str | int]:
    """Yields the lines of output and, once all is cleaned up, the exit status."""
    with closing(_scratch(session)) as scratch:
        _scratch.cache_clear()
        status = yield from scratch.python(arguments, timeout)
    yield status


def _write(path: Path, data: bytes, executable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as stream:
        stream.write(data)
    if executable:
        path.chmod(0o755)
