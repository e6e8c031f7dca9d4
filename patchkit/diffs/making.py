"""Have git compare files."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from patchkit.diffs.model import bytes_of
from patchkit.files import Changes, Files
from patchkit.git import fast_import_path, run_git

_RANGES = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


def make_diff(before: Files, changes: Changes, *, prefix: str = "sglang/") -> bytes:
    """The diff from `before` to `before` with `changes`, in a form that `git apply` takes."""
    if not changes:
        return b""
    old = {path: before.get(path) for path in changes}
    # `git diff --no-index` needs no repository, but puts its two folders into the names of
    # added, deleted and renamed files.
    with tempfile.TemporaryDirectory(prefix="patchkit-") as name:
        folder = Path(name)
        for part in ("objects", "refs", "info"):  # As in gitrepository-layout(5).
            (folder / part).mkdir()
        (folder / "HEAD").write_text("ref: refs/heads/new\n")
        (folder / "info/attributes").write_text("*.py diff=python\n")
        (folder / "config").write_text("[fastimport]\nunpackLimit = 0\n[pack]\ncompression = 0\n")
        commits = [*_commit(b"old", old, prefix), *_commit(b"new", changes, prefix)]
        run_git(folder, "fast-import", "--quiet", "--depth=0", stdin=b"".join(commits))
        options = "--patience", "--binary", "--find-renames", "--no-rename-empty", "--abbrev=12"
        return run_git(folder, "diff-tree", "-r", *options, "old", "new")


def _commit(branch: bytes, files: Changes, prefix: str) -> Iterator[bytes]:
    yield b"commit refs/heads/%s\ncommitter patchkit <> 0 +0000\ndata 0\n" % branch
    for path, file in files.items():
        if file is not None:
            mode, name = b"755" if file.executable else b"644", fast_import_path(prefix + path)
            yield b"M %s inline %s\ndata %d\n" % (mode, name, len(file.data))
            yield file.data


class Edit(NamedTuple):
    """`old[start:end]` becomes `new[new_start:new_end]`."""

    start: int
    end: int
    new_start: int
    new_end: int


def compare(old: list[str], new: list[str]) -> list[Edit]:
    """The runs of lines that differ. difflib takes quadratic time on SGLang's largest files."""
    if old == new:
        return []
    with tempfile.TemporaryDirectory(prefix="patchkit-") as name:
        folder = Path(name)
        (folder / "old").write_bytes(bytes_of(old))
        (folder / "new").write_bytes(bytes_of(new))
        options = "--no-index", "--patience", "--text", "--unified=0"
        diff = run_git(folder, "diff", *options, "old", "new", ok=(1,))
    return [Edit(*_span(*found[:2]), *_span(*found[2:])) for found in _RANGES.findall(diff)]


def _span(first: bytes, count: bytes) -> tuple[int, int]:
    """Convert a hunk header's range to a slice.

    A header counts from 1, and names an empty range by the line before it.
    """
    size = int(count or 1)
    start = int(first) - bool(size)
    return start, start + size
