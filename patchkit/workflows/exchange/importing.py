"""import: turn other people's patches into steps of a series."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from patchkit import progress
from patchkit.errors import DoesNotFit, Refused
from patchkit.files import Overlay, shown
from patchkit.patch_import.fitting import Incoming, read_incoming, require_changes
from patchkit.series import Series, fingerprint, resolve
from patchkit.series.edit import editing
from patchkit.series.hashing import is_unchanged
from patchkit.series.model import check_name
from patchkit.snapshot import Snapshot, require_no_upgrade
from patchkit.workflows.apply import compute
from patchkit.workflows.exchange.matching import Matches, match, steps_of
from patchkit.workflows.exchange.updating import Slot, arrange, fit, write
from patchkit.workspace import Workspace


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
    def of(cls, item: Incoming, slot: Slot) -> Self:
        files = tuple(map(shown, sorted(slot.fit.changes)))
        return cls(str(item), slot.name, files, slot.fit.left_out, slot.fit.notes, slot.outcome)


@dataclass(frozen=True)
class Imported:
    series: str
    patches: tuple[ImportedPatch, ...]
    stack: tuple[str, ...]
    """The series, in order, with which the new steps were seen to fit."""
    removed: tuple[str, ...] = ()
    """With --update, the steps whose patches the vendor has dropped."""


def import_patches(
    workspace: Workspace,
    specs: Sequence[str],
    name: str,
    *,
    why: str | None = None,
    update: bool = False,
) -> Imported:
    """Append a step to the series `name` for each patch: for all of them, or for none.

    With `update`, the steps that came from the same source are changed, moved and removed to match.
    """
    check_name(name, "series")
    incoming = read_incoming(specs, workspace.root)
    Snapshot.open(workspace)  # Without a snapshot, fail before the lock makes its folder.
    with editing(workspace, name) as editor:
        require_no_upgrade(workspace)
        snapshot, series = Snapshot.open(workspace), editor.read()
        existing, as_read = steps_of(workspace, series), fingerprint([series])
        matches = match(incoming, existing, workspace.root) if update else Matches({}, set())
        slots = arrange(incoming, existing, matches)
        stack = _fit_somewhere(snapshot, series, slots)
        if not matches.steps:
            require_changes([slot.fit for slot in slots if slot.item])
        if not is_unchanged([series], as_read):
            raise Refused(f"{name} was edited meanwhile", "nothing was changed. Run it again.")
        removed = write(workspace, editor, existing, slots, why)
        stack = _still_fitting(snapshot, stack, name)
    patches = tuple(ImportedPatch.of(slot.item, slot) for slot in slots if slot.item)
    return Imported(name, patches, tuple(stack), removed)


def _fit_somewhere(snapshot: Snapshot, series: Series, slots: list[Slot]) -> list[str]:
    """Try on top of the series that are applied below it, and then alone. Return the stack."""
    name, applied = series.name, snapshot.wanted_series()
    below = applied[: applied.index(name)] if name in applied else applied
    try:
        fit(_tree_of(snapshot, [*below, *series.requires]), series, slots)
    except DoesNotFit as error:
        if not below:
            raise
        try:
            fit(_tree_of(snapshot, series.requires), series, slots)
        except DoesNotFit:
            raise error from None
        progress.warn(f"{name} fits alone, but not on top of {', '.join(below)}: {error.message}")
        return [name]
    return applied if name in applied else [*below, name]


def _tree_of(snapshot: Snapshot, names: Sequence[str]) -> Overlay:
    return compute(snapshot, resolve(snapshot.workspace, names)).tree


def _still_fitting(snapshot: Snapshot, stack: list[str], name: str) -> list[str]:
    """Return `stack`, without the series above `name` if the new steps keep those from fitting."""
    if stack[-1] != name:
        try:
            _tree_of(snapshot, stack)
        except DoesNotFit as error:
            progress.warn(f"with these patches below it, {error.message}")
            return stack[: stack.index(name) + 1]
    return stack
