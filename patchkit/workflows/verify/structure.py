"""The structure rung: each series' own `checks.py`."""

import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import patchkit
from patchkit.codemods import Tree
from patchkit.errors import PatchkitError
from patchkit.files import Overlay, inside
from patchkit.remote.jobs.rungs import Rung, count
from patchkit.series import Series, load_module
from patchkit.series.hashing import test_files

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


@contextmanager
def noting_imports(series: Sequence[Series]) -> Iterator[set[Path]]:
    """Collect the files that the block imports, but for libraries and the series' test files."""
    before, found = dict(sys.modules), set[Path]()
    yield found
    libraries = (sysconfig.get_path("stdlib"), *patchkit.__path__)
    for name, module in dict(sys.modules).items():
        file = before.get(name) is not module and getattr(module, "__file__", None)
        if file and "-packages/" not in file and not any(map(Path(file).is_relative_to, libraries)):
            found.add(Path(file))
    found.difference_update(*map(test_files, series))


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
