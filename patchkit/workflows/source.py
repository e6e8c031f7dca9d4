"""A SOURCE: a host, `pypi:VERSION`, a wheel file, or a folder that holds the package."""

from __future__ import annotations

import os
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from patchkit import progress
from patchkit.errors import BadInput
from patchkit.files import Files, FolderFiles, Installed, SourcePackage
from patchkit.packages import SGLANG
from patchkit.workspace import Workspace

UNKNOWN_VERSION = "0.0.0.dev0"  # What SGLang itself reports when it has no version.


def open_source(
    workspace: Workspace, spec: str, *, as_is: bool = False, known: Files | None = None
) -> SourcePackage:
    """Open `spec`. Files equal to those in `known` need not travel from a host."""
    with streaming_source(workspace, spec, as_is=as_is, known=known) as source:
        return source


def streaming_source(
    workspace: Workspace,
    spec: str,
    *,
    as_is: bool,
    known: Files | None,
    python: str | None = None,
) -> AbstractContextManager[SourcePackage]:
    """Like `open_source`, but a host's files arrive as the block reads them, so a read can fail."""
    if not _is_host(spec):
        return nullcontext(_local_source(spec, python))
    from patchkit.workflows.pull_host import reading_host

    return reading_host(workspace, spec, as_is=as_is, known=known)


def _local_source(spec: str, python: str | None) -> SourcePackage:
    from patchkit import wheels

    if spec.lower().startswith("pypi:"):
        wheel = wheels.Wheel(wheels.fetch(spec[len("pypi:") :], python))
        origin = f"pypi:{wheel.version}"
        return SourcePackage(wheel, wheel.version, origin, wheel.metadata, wheel.path.parent.name)
    path = _path(spec)
    if spec.lower().endswith(".whl"):
        if not path.is_file():
            raise BadInput(f"there is no wheel file {spec}", "check the path.")
        wheel = wheels.Wheel(path)
        return SourcePackage(wheel, wheel.version, str(path.resolve()), wheel.metadata)
    if package := _package_in(path):
        return _folder_source(package, str(path.resolve()))
    raise BadInput(
        f"{spec} {f'holds no {SGLANG.name} package' if path.exists() else 'does not exist'}",
        "name a host, pypi:VERSION, a wheel, a venv, site-packages or a source checkout.",
    )


def _is_host(spec: str) -> bool:
    if spec.lower().startswith("pypi:") or spec.lower().endswith(".whl"):
        return False
    if (_path(spec) / "bin" / "python").exists():
        return True
    return not spec or not (spec.startswith(("/", ".", "~")) or _package_in(_path(spec)))


def _path(spec: str) -> Path:
    return Path(os.path.expanduser(spec))  # Unlike Path's, it leaves an unknown ~user alone.


def _package_in(folder: Path) -> Path | None:
    candidates = [folder / SGLANG.name, folder / SGLANG.upstream_folder]
    candidates += [folder] if folder.resolve().name == SGLANG.name else []
    return next(
        (found.resolve() for found in candidates if (found / "__init__.py").is_file()), None
    )


def _folder_source(package: Path, origin: str) -> SourcePackage:
    from patchkit.wheels import version_in

    infos = [
        FolderFiles(info) for info in package.parent.glob(f"{SGLANG.distribution}-*.dist-info")
    ]
    metadata = {}
    if len(infos) == 1:
        metadata = {name: file.data for name in infos[0].paths() if (file := infos[0].get(name))}
    files = FolderFiles(package)
    version = version_in(metadata) or _version_in_code(files)
    if version is None:
        progress.warn(f"{origin} states no version; it is recorded as {UNKNOWN_VERSION}")
    return SourcePackage(Installed(files, SGLANG), version or UNKNOWN_VERSION, origin, metadata)


def _version_in_code(files: Files) -> str | None:
    for file in filter(None, map(files.get, ("_version.py", "version.py"))):
        if found := re.search(rb"""(?m)^__version__ *= *(?:\w+ *= *)?["']([\w.+!-]+)""", file.data):
            return found[1].decode()
    return None
