"""The steps and flags that this workspace holds or has held, as marks for a host to compare.

A push may take those off, whoever deployed them. There are two witnesses: the workspace's own
record of what was applied and pushed here, and the history of its git branch.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from patchkit.files import read_file
from patchkit.git import users_git
from patchkit.remote.deploy.marks import flag_marks, mark, series_mark
from patchkit.series import Series
from patchkit.snapshot import AppliedStep
from patchkit.snapshot.step_digests import recall_held, remember_held
from patchkit.workspace import CONFIG, Workspace

_SETTINGS = (CONFIG, "snapshot/lock.toml", "*_vars/*", "*hosts*", "*inventory*")


def held_marks(
    workspace: Workspace, stack: Sequence[Series], flags: Iterable[Sequence[str]]
) -> list[str]:
    """`flags` are those of the hosts that are being pushed to."""
    remember_held(workspace, {found for words in flags for found in flag_marks(" ".join(words))})
    versions = "\n".join(_objects(workspace.root, *_SETTINGS))
    settings = users_git(workspace.root, "cat-file", "--batch", given=versions)
    trees = re.findall(r'(?m)^tree_hash = "(.+)"', settings)
    digests = (*recall_held(workspace), *_objects(workspace.root, "patches"), *trees)
    applied = (series_mark(series.name) for series in stack)
    return sorted({*map(mark, digests), *flag_marks(settings), *applied})


def sources_of(applied: AppliedStep, stack: Sequence[Series]) -> list[str]:
    """Marks of git's ids for a step's diff or shipped files. A codemod may depend on any file."""
    steps = (step for series in stack if series.name == applied.series for step in series.steps)
    actions = (action for step in steps if step.name == applied.step for action in step.actions)
    files = [
        read_file(path).data
        for action in actions
        if action.variant == applied.variant
        for path in ([action.diff] if action.diff else action.shipped().values())
    ]
    return [mark(hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()) for data in files]


def _objects(root: Path, *paths: str) -> list[str]:
    """git's ids of every version of these paths on this branch."""
    options = ("--objects", "--full-history", "--missing=allow-any")
    listed = users_git(root, "rev-list", *options, "HEAD", "--", *paths)
    return re.findall(r"(?m)^(\w+) \S", listed)
