"""Hashes of series, by which patchkit tells whether they have changed."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from patchkit.files import MAX_FILE_BYTES, FolderFiles
from patchkit.series.model import MANIFEST, Series, Step, read_series

_TOOLKIT = Path(__file__).resolve().parent.parent
_ENGINE = ("codemods/*.py", "diffs/*.py", "patch_import/*.py", "series/*.py", "files.py")
# What editors and tools leave. Other hidden files, such as `.env`, may be a test's input.
_LITTER = re.compile(r"~$|\.sw[a-p]$|/\.(#|git|DS_Store$|(idea|vscode|\w+_(cache|checkpoints))/)")


def fingerprint(stack: Sequence[Series]) -> str:
    """A hash of the series and of the code that runs them."""
    engine = (path for glob in _ENGINE for path in sorted(_TOOLKIT.glob(glob)))
    return hash_text(sys.version, *map(hash_file, engine), series_hash(stack))


def is_unchanged(stack: Sequence[Series], hashed: str) -> bool:
    """Whether the series on disk are still as they were read, and have that fingerprint."""
    return hashed == fingerprint(stack) and all(read_series(one.folder) == one for one in stack)


def series_hash(stack: Sequence[Series]) -> str:
    """A hash of each series' folder, and of the files that it ships from elsewhere."""
    return hash_text(
        *(hash_files(series, _files_in(series) | sources_of(series.steps)) for series in stack)
    )


def tests_hash(stack: Sequence[Series]) -> str:
    """A hash of the checks and smoke tests of the series."""
    return hash_text(*(hash_files(one, paths) for one in stack if (paths := test_files(one))))


def test_files(series: Series) -> set[Path]:
    """A series' checks and smoke test, with the helpers and data that they may read."""
    if not ((series.folder / "checks.py").exists() or (series.folder / "smoke").is_dir()):
        return set()
    inert = {series.folder / MANIFEST} | sources_of(series.steps)
    return {
        path
        for path in _files_in(series) - inert
        if (path.suffix != ".md" or path.is_relative_to(series.folder / "smoke"))
        and not _LITTER.search(f"/{path.relative_to(series.folder)}")
    }


def sources_of(steps: Iterable[Step]) -> set[Path]:
    actions = [action for step in steps for action in step.actions]
    named = {path for action in actions for path in (action.codemod, action.diff) if path}
    return named | {path for action in actions for path in action.shipped().values()}


def hash_files(series: Series, paths: Iterable[Path]) -> str:
    """Hash each file's name below patches/, its content and whether it is executable."""
    start = f"{series.folder.parent}/"
    named = {os.path.normpath(str(path).removeprefix(start)): path for path in paths}
    return hash_text(*(f"{name} {hash_file(named[name])}" for name in sorted(named)))


def hash_text(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _files_in(series: Series) -> set[Path]:
    return {series.folder / name for name in FolderFiles(series.folder).paths()}


def hash_file(path: Path) -> str:
    try:
        with path.open("rb", buffering=0) as stream:
            info = os.fstat(stream.fileno())
            if info.st_size > MAX_FILE_BYTES:  # No step can take it, so it need not be read.
                return f"{info.st_size} {info.st_mtime_ns}"
            return f"{hashlib.sha256(stream.readall()).hexdigest()} {info.st_mode & 0o100}"
    except FileNotFoundError:
        return "missing"
