"""The structure rung: each series' own `checks.py`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from patchkit.codemods import Tree
from patchkit.errors import PatchkitError
from patchkit.files import Overlay, inside
from patchkit.remote.jobs.rungs import Rung, count
from patchkit.series import Series, load_module

CHECKS = "checks.py"


def check(rung: Rung, tree: Overlay, series: Sequence[Series]) -> None:
    ran = 0
    for one in series:
        if not (one.folder / CHECKS).is_file():
            continue
        try:
            module = load_module(one, CHECKS)
        except PatchkitError as error:
            rung.problems.append(error.message)
            continue
        checks = {
            name: value
            for name, value in vars(module).items()
            if name.startswith("check_") and callable(value)
        }
        if not checks:
            rung.problems.append(f"{one.folder / CHECKS} defines no function named check_*")
        for name, function in checks.items():
            rung.problems += [f"{text} [{one.name}: {name}]" for text in _run(function, tree)]
        ran += len(checks)
    if ran:
        rung.detail = count(ran, "check")
    elif not rung.problems:
        rung.skip("no series has checks")


def _run(function: Callable[[Any], Any], tree: Overlay) -> list[str]:
    try:
        # A copy, so that a check that edits the tree misleads no other.
        found = function(Tree(inside(tree)))
        if isinstance(found, bool):
            return [f"returned {found}; a check returns or yields its problems as strings"]
        return [found] if found and isinstance(found, str) else list(map(str, found or ()))
    except PatchkitError as error:
        return [error.message]
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return [f"{frame.filename}:{frame.lineno}: {type(error).__name__}: {error}"]
