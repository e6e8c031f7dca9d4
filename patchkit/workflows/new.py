"""new: start a series, or give one a codemod or a structure check to fill in."""

from dataclasses import dataclass, replace
from pathlib import Path

from patchkit.errors import BadInput
from patchkit.series import available, fingerprint, resolve
from patchkit.series.edit import Editor, editing
from patchkit.series.model import MANIFEST, check_name
from patchkit.snapshot import Snapshot, require_no_upgrade
from patchkit.workflows.apply import own_fingerprint, update_lock
from patchkit.workflows.tree_state import staleness
from patchkit.workspace import Workspace

_CODEMOD = '''\
"""Say here what this codemod changes."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    # An example to replace. `find_class` and `find_function` follow a symbol to its file.
    tree.module("__init__.py").append("{marker} = True")
'''
_CODEMOD_TEST = """\
import runpy
from pathlib import Path

from patchkit.codemods import assert_codemod

apply = runpy.run_path(str(Path(__file__).parents[1] / "{codemod}"))["apply"]


def test_marks_the_package():
    assert_codemod(
        apply,
        before={{"__init__.py": "import os\\n"}},
        after={{"__init__.py": "import os\\n{marker} = True\\n"}},
    )
"""
_CHECKS = '''\
"""`patchkit verify` runs each `check_` function on the patched tree. Each yields its problems."""

from collections.abc import Iterator

from patchkit.codemods import Tree


def check_no_breakpoint_is_left(tree: Tree) -> Iterator[str]:
    for path in tree.search("breakpoint()"):
        if path in tree.files.changes and tree.module(path).count("breakpoint()"):
            yield f"{path}: a breakpoint() is left"
'''


@dataclass(frozen=True)
class Created:
    series: str
    files: list[Path]
    to_apply: list[str]
    """The series to apply before `save` takes this one; empty if there is no need."""


def new(
    workspace: Workspace, name: str, *, requires: tuple[str, ...], codemod: str | None, check: bool
) -> Created:
    """Create the series and put it on top of the applied ones, where `save` finds it."""
    require_no_upgrade(workspace)
    exists = name in available(workspace)
    if exists and not (codemod or check or requires):
        raise BadInput(f"there is already a series {name}", "choose another name.")
    check_name(name, "series")
    resolve(workspace, requires)  # Before anything is created.
    snapshot = Snapshot.find(workspace)
    with editing(workspace, name) as editor:
        written = [MANIFEST]
        if requires:
            with editor.document() as document:
                document["requires"] = list(dict.fromkeys([*editor.read().requires, *requires]))
        written += _add_codemod(editor, check_name(codemod, "step")) if codemod else []
        if check:
            if (editor.folder / "checks.py").exists():
                raise BadInput(f"{name} already has checks.py", "add a `check_` function to it.")
            editor.write("checks.py", _CHECKS.encode())
            written.append("checks.py")
        resolve(workspace, [name])
        to_apply = _put_on_top(workspace, name) if snapshot and not exists else []
    return Created(name, [editor.folder / path for path in written], to_apply)


def _add_codemod(editor: Editor, step: str) -> list[str]:
    stem = editor.free_name(step).replace("-", "_")
    path = editor.free_path("codemods", stem, ".py")
    test = editor.free_path("tests", f"test_{stem}", ".py")
    marker = f"PATCHED_{stem.upper()}"
    editor.add_step(step, "Say here why this step exists.", codemod=path)
    editor.write(path, _CODEMOD.format(marker=marker).encode())
    editor.write(test, _CODEMOD_TEST.format(marker=marker, codemod=path).encode())
    return [path, test]


def _put_on_top(workspace: Workspace, name: str) -> list[str]:
    """Record the new series as applied.

    If that would change files, return the series that the user must apply instead.
    """
    snapshot = Snapshot.open(workspace)  # Again, now that no other command can change it.
    *required, series = resolve(workspace, [name])
    names = [*(other for other in snapshot.wanted_series() if other != name), name]
    if series.steps or any(other.name not in names for other in required):
        return names
    try:
        if snapshot.record.left_out or staleness(snapshot):
            return names
    except BadInput:  # An applied series is broken, which `apply` will report.
        return names
    # A series with no step changes no file, so it is applied as soon as it is recorded.
    stack = resolve(workspace, names)
    record = replace(snapshot.record, series=tuple(names), fingerprint=fingerprint(stack))
    snapshot.rerecord(replace(record, own_fingerprint=own_fingerprint(workspace, stack)))
    update_lock(snapshot, may_relock=False)
    return []
