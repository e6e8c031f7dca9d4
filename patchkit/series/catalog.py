"""Find series by name, in the workspace or among those that patchkit ships."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from patchkit import tomlfile
from patchkit.errors import BadInput
from patchkit.files import FolderFiles
from patchkit.series.model import MANIFEST, Series, read_series
from patchkit.workspace import Workspace

_TOOLKIT = Path(__file__).resolve().parent.parent
# Inside the package in a wheel, and beside it in a checkout.
BUNDLED = (_TOOLKIT / "bundled" if (_TOOLKIT / "bundled").is_dir() else _TOOLKIT.parent) / "patches"


def available(workspace: Workspace) -> dict[str, Path]:
    """Each series' folder by name. One in the workspace wins over a bundled one."""
    places = (BUNDLED, workspace.patches)
    manifests = (found for place in places for found in sorted(place.glob(f"*/{MANIFEST}")))
    return {manifest.parent.name: manifest.parent for manifest in manifests}


def find(workspace: Workspace, name: str) -> Series:
    folders = available(workspace)
    if name not in folders:
        close = tomlfile.nearest(name, folders)
        raise BadInput(
            f"there is no series {name!r}" + (f"; did you mean {close}?" if close else ""),
            f"a series is patches/NAME/{MANIFEST}; there are: {', '.join(folders) or 'none'}. "
            "`patchkit new NAME` starts one.",
        )
    return read_series(folders[name])


def resolve(workspace: Workspace, names: Iterable[str]) -> list[Series]:
    """The named series in order, each once and after the series that it requires."""
    ordered: dict[str, Series] = {}

    def visit(name: str, waiting: tuple[str, ...]) -> None:
        if name in waiting:
            raise BadInput(
                f"series require each other: {' -> '.join((*waiting, name))}",
                f"take one out of `requires` in its {MANIFEST}.",
            )
        if name not in ordered:
            series = find(workspace, name)
            for required in series.requires:
                visit(required, (*waiting, name))
            ordered[name] = series

    for name in names:
        visit(name, ())
    return list(ordered.values())


def fingerprint(stack: Sequence[Series]) -> str:
    """A hash of the series and of the code that runs them: equal hashes give equal steps."""
    digest = hashlib.sha256()
    for series in stack:
        actions = [action for step in series.steps for action in step.actions]
        sources = {path for action in actions for path in action.shipped().values()}
        sources |= {path for action in actions for path in (action.codemod, action.diff) if path}
        sources |= {series.folder / name for name in FolderFiles(series.folder).paths()}
        for path in sorted(sources):
            name = os.path.relpath(path, series.folder.parent)
            digest.update(repr((name, path.stat().st_mode & 0o100)).encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    for engine in ("codemods", "diffs", "series"):
        for path in sorted((_TOOLKIT / engine).glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
