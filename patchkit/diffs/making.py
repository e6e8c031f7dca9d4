"""Have git compare files."""

import re
from typing import NamedTuple

from patchkit.diffs.model import bytes_of
from patchkit.files import Changes, Files
from patchkit.git import scratch_repository, write_commit

_RANGES = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


def make_diff(before: Files, changes: Changes) -> bytes:
    """The diff from `before` to `before` with `changes`, in a form that `git apply` takes."""
    if not changes:
        return b""
    sides = {b"refs/heads/old": {p: before.get(p) for p in changes}, b"refs/heads/new": changes}
    # `git diff --no-index` needs no commits, but puts its two folders into the names of added,
    # deleted and renamed files.
    with scratch_repository() as git:
        with git.feeding("-c", "fastimport.unpackLimit=0", "fast-import", "--depth=0") as out:
            for branch, files in sides.items():
                write_commit(out, branch, "", ((p, file) for p, file in files.items() if file))
        options = "--patience", "--binary", "--find-renames", "--no-rename-empty", "--abbrev=12"
        return git.run("diff-tree", "-r", *options, "old", "new")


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
    with scratch_repository(old=bytes_of(old), new=bytes_of(new)) as git:
        options = "--no-index", "--patience", "--text", "--unified=0"
        diff = git.run("diff", *options, "old", "new", ok=(1,))
    return [Edit(*_span(*found[:2]), *_span(*found[2:])) for found in _RANGES.findall(diff)]


def _span(first: bytes, count: bytes) -> tuple[int, int]:
    """Convert a hunk header's range to a slice.

    A header counts from 1, and names an empty range by the line before it.
    """
    size = int(count or 1)
    start = int(first) - bool(size)
    return start, start + size
