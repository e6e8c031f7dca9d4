"""apply and unapply: make the tree the pristine base plus a stack of series."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from patchkit import progress
from patchkit.errors import BadInput, DoesNotFit
from patchkit.series import Outcome, Plan, Series, fingerprint, plan, resolve
from patchkit.snapshot import AppliedStep, Record, Snapshot, exclusive, require_no_upgrade
from patchkit.workspace import Workspace


@dataclass(frozen=True)
class Applied:
    version: str
    series: tuple[str, ...]
    steps: tuple[AppliedStep, ...]
    removed: tuple[str, ...]
    """Series that were applied before and no longer are."""
    changed: bool


def apply(workspace: Workspace, names: Sequence[str], *, discard_edits: bool = False) -> Applied:
    """Rebuild the tree with exactly the series `names`, and those that they require."""
    with exclusive(workspace):
        require_no_upgrade(workspace)
        snapshot = Snapshot.open(workspace)
        stack, before, version = resolve(workspace, names), snapshot.record, snapshot.lock.version
        if not discard_edits:
            snapshot.require_saved()
        changed = discard_edits or before.fingerprint != fingerprint(stack)
        if changed:
            computed = _plan(snapshot, stack)
            store(snapshot, stack, computed, over_edits=discard_edits)
    for series in stack:
        if series.tested and version not in series.tested:
            progress.warn(
                f"{series.name} fits, but is untested on sglang {version}; "
                "`patchkit verify --launch` tests it"
            )
    after = snapshot.record
    removed = tuple(name for name in before.series if name not in after.series)
    return Applied(version, after.series, after.steps, removed, changed)


def reapply(workspace: Workspace, *, discard_edits: bool = False) -> Applied:
    """Rebuild the tree with the series that are applied now."""
    applied = Snapshot.open(workspace).applied()
    if not applied and not discard_edits:
        raise BadInput("no series is applied", "name one, as in `patchkit apply ddtree`.")
    return apply(workspace, applied, discard_edits=discard_edits)


def unapply(workspace: Workspace, name: str | None, *, discard_edits: bool = False) -> Applied:
    """Rebuild the tree without the series `name`, or without any."""
    applied = Snapshot.open(workspace).applied()
    if name is not None and name not in applied:
        raise BadInput(f"{name} is not applied", f"applied: {', '.join(applied) or 'nothing'}.")
    kept = [other for other in applied if name not in (None, other)]
    for series in resolve(workspace, kept):
        if name in series.requires:
            raise BadInput(f"{series.name} requires {name}", f"unapply {series.name} first.")
    return apply(workspace, kept, discard_edits=discard_edits)


def _plan(snapshot: Snapshot, stack: Sequence[Series]) -> Plan:
    try:
        return plan(snapshot.base(), stack, version=snapshot.lock.version)
    except DoesNotFit as error:
        from patchkit.wheels import differing_from_record

        if not (edited := differing_from_record(snapshot.base(), snapshot.metadata)):
            raise
        raise DoesNotFit(
            f"{error.message}\nthe snapshot is not what pip installed; these files were edited or "
            f"copied in by hand: {', '.join(edited[:8])}{' ...' if edited[8:] else ''}",
            "nothing was changed. Pull the host without --as-is, or pull "
            f"pypi:{snapshot.lock.version}, and apply again. docs/hosts.md shows the way over.",
        ) from error


def store(
    snapshot: Snapshot, stack: Sequence[Series], computed: Plan, *, over_edits: bool = False
) -> None:
    """Write a plan into the snapshot, one commit a step."""
    commits = [
        (f"{result.series.name}: {result.step.name}\n\n{result.step.why.strip()}\n", result.changes)
        for result in computed.results
        if result.outcome is Outcome.APPLIED
    ]
    steps = tuple(
        AppliedStep(r.series.name, r.step.name, r.variant, r.outcome, tuple(sorted(r.changes)))
        for r in computed.results
    )
    record = Record(tuple(series.name for series in stack), steps, fingerprint(stack))
    snapshot.rewrite(commits, record, over_edits=over_edits)
