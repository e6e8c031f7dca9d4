"""Find series by name, in the workspace or among those that patchkit ships."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from patchkit import tomlfile
from patchkit.errors import BadInput
from patchkit.series.model import MANIFEST, Series, read_series
from patchkit.workspace import Workspace

_TOOLKIT = Path(__file__).resolve().parent.parent
# Inside the package in a wheel, and beside it in a checkout.
BUNDLED = (_TOOLKIT / "bundled" if (_TOOLKIT / "bundled").is_dir() else _TOOLKIT.parent) / "patches"

StepName = tuple[str, str]
"""A series, and one of its steps."""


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


def is_bundled(workspace: Workspace, name: str) -> bool:
    return available(workspace).get(name) == BUNDLED / name


def runs_own_code(stack: Iterable[Series]) -> bool:
    """Whether a series other than the bundled ones has a codemod, which may read anything."""
    own = (series for series in stack if series.folder.parent != BUNDLED)
    return any(action.codemod for one in own for step in one.steps for action in step.actions)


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


def find_step(spelled: str, steps: Sequence[StepName]) -> StepName:
    """Find the step that the user named as STEP or, where two series share a name, SERIES:STEP."""
    series, _, name = (part.strip() for part in spelled.replace("/", ":").rpartition(":"))
    matches = [step for step in steps if step[1] == name and series in ("", step[0])]
    if len(matches) > 1:
        choices = " or ".join(map(":".join, matches))
        raise BadInput(f'more than one series has a step "{name}"', f"write it as {choices}.")
    if not matches:
        close = tomlfile.nearest(name, [step for _, step in steps])
        raise BadInput(
            f"the applied series have no step {spelled!r}"
            + (f"; did you mean {close}?" if close else ""),
            "`patchkit list -v` lists the steps.",
        )
    return matches[0]
