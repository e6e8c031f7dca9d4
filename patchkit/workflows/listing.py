"""list: the series at hand."""

from dataclasses import dataclass

from patchkit.errors import BadInput
from patchkit.series import available, find
from patchkit.snapshot import Snapshot
from patchkit.workspace import Workspace


@dataclass(frozen=True)
class Listed:
    name: str
    source: str
    """Either "workspace" or "bundled"."""
    applied: bool
    description: str = ""
    requires: tuple[str, ...] = ()
    steps: tuple[str, ...] = ()
    error: str | None = None


def list_series(workspace: Workspace) -> list[Listed]:
    """One that cannot be read is listed with its error, so that it hides no other."""
    snapshot = Snapshot.find(workspace)
    applied, listed = snapshot.applied() if snapshot else [], []
    for name, folder in sorted(available(workspace).items()):
        head = (
            name,
            "workspace" if folder.parent == workspace.patches else "bundled",
            name in applied,
        )
        try:
            series = find(workspace, name)
        except BadInput as error:
            listed.append(Listed(*head, error=error.message))
        else:
            steps = tuple(step.name for step in series.steps)
            listed.append(Listed(*head, series.description, series.requires, steps))
    return listed
