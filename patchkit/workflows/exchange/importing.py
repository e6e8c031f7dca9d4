"""import: turn other people's patches into steps of a series."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from patchkit import progress
from patchkit.errors import DoesNotFit
from patchkit.files import Overlay, shown
from patchkit.patch_import.fitting import (
    Fitted,
    Fitter,
    Incoming,
    read_incoming,
    require_changes,
)
from patchkit.series import available, resolve
from patchkit.series.edit import editing
from patchkit.series.model import check_name
from patchkit.snapshot import Snapshot, exclusive, require_no_upgrade
from patchkit.workflows.apply import compute
from patchkit.workflows.exchange.provenance import Provenance, read_provenance, write_provenance
from patchkit.workspace import Workspace

T = TypeVar("T")


@dataclass(frozen=True)
class ImportedPatch:
    source: str
    step: str | None
    """None for a patch that touches nothing in the package."""
    files: tuple[str, ...]
    left_out: tuple[str, ...]
    notes: tuple[str, ...]
    outcome: str
    """`added` or `left out`; with --update also `changed` or `unchanged`."""

    @classmethod
    def of(cls, item: Incoming, fit: Fitted, step: str | None, outcome: str) -> ImportedPatch:
        files, outcome = tuple(map(shown, sorted(fit.changes))), outcome if step else "left out"
        return cls(str(item), step, files, fit.left_out, fit.notes, outcome)


@dataclass(frozen=True)
class Imported:
    series: str
    patches: tuple[ImportedPatch, ...]
    stack: tuple[str, ...]
    """The series, in order, with which the new steps were seen to fit."""
    removed: tuple[str, ...] = ()
    """With --update, the steps whose patches the vendor has dropped."""


def import_patches(
    workspace: Workspace, specs: Sequence[str], name: str, *, why: str | None = None
) -> Imported:
    """Append a step to the series `name` for each patch. If one does not fit, none is added."""
    check_name(name, "series")
    incoming = read_incoming(specs, workspace.root)
    with locked(workspace) as snapshot:

        def fit_on(below: list[str]) -> list[Fitted]:
            names = [*below, name] if name in available(workspace) else below
            fitter, fitted = Fitter(tree_of(snapshot, names), incoming), []
            with progress.task("importing", len(incoming)) as advance:
                for item in incoming:
                    fitted.append(fitter.fit(item))
                    advance(1)
            fitter.finish()
            return fitted

        stack, fitted = fit_somewhere(snapshot, name, fit_on)
        require_changes(fitted)
        patches = []
        with editing(workspace, name) as editor:
            provenance = read_provenance(workspace, editor.folder)
            for item, fit in zip(incoming, fitted, strict=True):
                step = None
                if fit.diff:
                    step = editor.free_name(item.title(numbered=item.input.is_numbered))
                    editor.write(path := editor.free_path("diffs", step, ".diff"), fit.diff)
                    editor.add_step(step, why or item.why, diff=path)
                    provenance[path] = Provenance.of(item, fit.diff)
                patches.append(ImportedPatch.of(item, fit, step, "added"))
            write_provenance(editor, provenance)
            stack = still_fitting(snapshot, stack, name)
    return Imported(name, tuple(patches), tuple(stack))


@contextmanager
def locked(workspace: Workspace) -> Iterator[Snapshot]:
    Snapshot.open(workspace)  # Without a snapshot, fail before the lock makes its folder.
    with exclusive(workspace):
        require_no_upgrade(workspace)
        yield Snapshot.open(workspace)


def tree_of(snapshot: Snapshot, names: list[str]) -> Overlay:
    return compute(snapshot, resolve(snapshot.workspace, names)).tree


def fit_somewhere(
    snapshot: Snapshot, name: str, fit_on: Callable[[list[str]], T]
) -> tuple[list[str], T]:
    """Try on top of the series that are applied below `name`, and then without them."""
    applied = snapshot.wanted_series()
    below = applied[: applied.index(name)] if name in applied else applied
    try:
        return applied if name in applied else [*below, name], fit_on(below)
    except DoesNotFit as error:
        if not below:
            raise
        try:
            fitted = fit_on([])
        except DoesNotFit:
            raise error from None
        progress.warn(f"{name} fits alone, but not on top of {', '.join(below)}: {error.message}")
        return [name], fitted


def still_fitting(snapshot: Snapshot, stack: list[str], name: str) -> list[str]:
    """Return `stack`, without the series above `name` if the new steps keep those from fitting."""
    if stack[-1] != name:
        try:
            tree_of(snapshot, stack)
        except DoesNotFit as error:
            progress.warn(f"with these patches below it, {error.message}")
            return stack[: stack.index(name) + 1]
    return stack
