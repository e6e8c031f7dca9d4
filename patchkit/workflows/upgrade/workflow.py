"""Start, continue and abort an upgrade.

Each run replays the series from the start with the resolutions made so far, so a run that was
killed can simply be repeated. Series change only at the very end.
"""

from __future__ import annotations

import itertools
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from patchkit import progress
from patchkit.codemods.source import parse
from patchkit.diffs import make_diff
from patchkit.errors import BadInput, DoesNotFit, PatchkitError, Refused
from patchkit.files import Changes, File, Files, Overlay, Source, write_atomically
from patchkit.series import Plan, plan, resolve
from patchkit.series.edit import editing
from patchkit.snapshot import Record, Snapshot, exclusive, parking, replace_snapshot, transaction
from patchkit.workflows.apply import store
from patchkit.workflows.source import open_source
from patchkit.workflows.tree_state import require_current
from patchkit.workflows.upgrade.carrying import Conflict
from patchkit.workflows.upgrade.crowding import ASIDE
from patchkit.workflows.upgrade.journal import Journal, end, parked
from patchkit.workflows.upgrade.replaying import Replayed, key_of, replay
from patchkit.workflows.upgrade.upstream import UpstreamChange, upstream_changes
from patchkit.workflows.upgrade.variants import add_variant
from patchkit.workspace import Workspace

_MARKER = re.compile(rb"^(?:[<>]{7} |[<=>]{7}\r?$)", re.MULTILINE)


@dataclass(frozen=True)
class UpgradedStep:
    series: str
    step: str
    outcome: str
    variant: str | None
    moves: tuple[str, ...]


@dataclass(frozen=True)
class Upgraded:
    old_version: str
    version: str
    steps: tuple[UpgradedStep, ...]
    conflicts: tuple[Conflict, ...]
    """If there are any, the upgrade has stopped at the last of `steps`."""
    upstream: tuple[UpstreamChange, ...]
    upstream_diff: Path | None


def start(workspace: Workspace, spec: str, *, as_is: bool = False) -> Upgraded:
    parking.require_no_upgrade(workspace)
    Snapshot.open(workspace)
    with exclusive(workspace):
        old = Snapshot.open(workspace)
        require_current(old, whole=True)
        if not old.applied():
            raise BadInput(
                "no series is applied, so there is nothing to carry",
                f"apply one first, or just run `patchkit pull --from {spec}`.",
            )
        source = open_source(workspace, spec, as_is=as_is, known=old.base())
        before = _plan(workspace, old, old.applied())
        # Whatever is wrong with the series or the source shows here, before anything changes.
        steps = replay(before, source.files, source.version, {})
        report = _report(workspace, old, source.version, steps, before, source.files)
        journal = Journal(source.origin, old.applied(), as_is)
        journal.begin(workspace)
        _switch(workspace, journal, source, {})
        # The old snapshot's files are now those that were parked, and so may the source's be.
        old, new = Snapshot.open(parked(workspace)), Snapshot.open(workspace)
        for step in steps:
            step.old_tree.base, step.new_tree.base = old.base(), new.base()
        _settle(workspace, journal, old, steps, before.tree.changes, {})
    return report


def resume(workspace: Workspace) -> Upgraded:
    with exclusive(workspace):
        journal = Journal.read(workspace)
        if journal.phase == "aborting":
            raise Refused("this upgrade is half undone", "run `patchkit upgrade --abort` again.")
        old = Snapshot.open(parked(workspace))
        if journal.stopped_at is None:
            edits = _keep_edits(workspace)
        else:
            stopped = Snapshot.open(workspace)
            edits = stopped.edits()
            journal.resolutions[journal.stopped_at] = _resolution(stopped.head(), edits)
            journal.stopped_at = None
        journal.restore_series(workspace)
        journal.save(workspace)
        if journal.phase == "parked":
            source = open_source(workspace, journal.origin, as_is=journal.as_is, known=old.base())
            _switch(workspace, journal, source, edits)
            edits = {}
        new = Snapshot.open(workspace)
        before = _plan(workspace, old, journal.series)
        steps = replay(before, new.base(), new.lock.version, journal.resolutions)
        _keep_unused(workspace, journal, steps, before)
        report = _report(workspace, old, new.lock.version, steps, before, new.base())
        _settle(workspace, journal, old, steps, before.tree.changes, edits)
    return report


def abort(workspace: Workspace) -> str:
    """Returns the version that the snapshot has again."""
    with exclusive(workspace):
        journal = Journal.read(workspace)
        resolutions = () if journal.phase == "aborting" else journal.resolutions.values()
        edits = _keep_edits(workspace, "".join(resolutions).encode("latin-1"))
        journal.phase = "aborting"
        journal.save(workspace)
        journal.restore_series(workspace)
        parking.restore(workspace, parked(workspace), over=edits)
        end(workspace)
        return Snapshot.open(workspace).lock.version


def _plan(workspace: Workspace, snapshot: Snapshot, names: list[str]) -> Plan:
    return plan(snapshot.base(), resolve(workspace, names), version=snapshot.lock.version)


def _switch(workspace: Workspace, journal: Journal, source: Source, over: Changes) -> None:
    replace_snapshot(workspace, source, as_is=journal.as_is, over=over)
    journal.phase = "switched"
    journal.save(workspace)


def _settle(
    workspace: Workspace,
    journal: Journal,
    old: Snapshot,
    steps: list[Replayed],
    was: Changes,
    over: Changes,
) -> None:
    """Stop at the conflict, or store the variants and end the upgrade."""
    new = Snapshot.open(workspace)
    if steps and steps[-1].carried.conflicts:
        commits = [(f"{s.key}\n", s.carried.changes) for s in steps[:-1] if s.carried.changes]
        with transaction(workspace) as current:
            new.rewrite(commits, Record(tuple(journal.series)), over=over)
            for path, file in sorted(steps[-1].carried.changes.items(), key=lambda c: bool(c[1])):
                current.replace(new.package, path, new.applied_files().get(path), file)
        journal.stopped_at = steps[-1].key
        journal.save(workspace)
        return
    wanted = Overlay(new.base())
    with ExitStack() as edits:
        editors = {}
        for step in steps:
            wanted.update(step.carried.changes)
            if step.needs_variant:
                if (name := step.old.series.name) not in editors:
                    journal.remember_series(workspace, name)
                    editors[name] = edits.enter_context(editing(workspace, name))
                add_variant(editors[name], step, old.lock.version, new.lock.version)
        after = _plan(workspace, new, journal.series)
        if after.tree.changes != wanted.changes or (
            editors and _plan(workspace, old, journal.series).tree.changes != was
        ):
            raise DoesNotFit(
                "with their new variants, the series do not give the merged tree",
                "a codemod may give another result each time. Run `patchkit upgrade --abort`.",
            )
    store(new, resolve(workspace, journal.series), after, over=over)
    end(workspace)


def _resolution(head: Files, edits: Changes) -> str:
    """The user's edits, as a diff, once no conflict is left in them."""
    hint = "edit that file in snapshot/tree, then run `patchkit upgrade --continue` again."
    for path, file in edits.items():
        if file is None:
            continue
        if ASIDE in path:
            raise DoesNotFit(
                f"{path} is still set aside",
                "rename or delete it, then run `patchkit upgrade --continue` again.",
            )
        before = (head.get(path) or File(b"")).data
        marks = list(_MARKER.finditer(file.data))
        if len(marks) > len(_MARKER.findall(before)):
            line = file.data.count(b"\n", 0, marks[0].start()) + 1
            raise DoesNotFit(f"{path}:{line} still has conflict markers", hint)
        if path.endswith(".py") and (fault := _fault(path, file.data)) and not _fault(path, before):
            raise DoesNotFit(fault, hint)
    return make_diff(head, edits).decode("latin-1")


def _fault(path: str, data: bytes) -> str | None:
    try:
        parse(path, data)
    except DoesNotFit as error:
        return error.message
    return None


def _keep_unused(
    workspace: Workspace, journal: Journal, steps: list[Replayed], before: Plan
) -> None:
    """A series that is edited during an upgrade can leave a resolution without its place."""
    used = {step.key for step in steps if step.outcome == "resolved"}
    used |= {key_of(result) for result in before.results[len(steps) :]}
    if unused := [key for key in journal.resolutions if key not in used]:
        diff = "".join(journal.resolutions[key] for key in unused).encode("latin-1")
        if diff:
            write_atomically(path := workspace.state / "unused-resolutions.diff", diff)
            progress.warn(
                f"the series have changed, so the resolution of {', '.join(unused)} no longer "
                f"fits; it is kept in {path}"
            )


def _keep_edits(workspace: Workspace, earlier: bytes = b"") -> Changes:
    """Write the unsaved edits, and `earlier` ones, to a file. They may then be overwritten."""
    diff, edits = earlier, Changes()
    with suppress(PatchkitError):  # A damaged tree is one more reason to go back.
        snapshot = Snapshot.open(workspace)
        found = snapshot.edits()
        diff, edits = diff + make_diff(snapshot.head(), found), found
    if diff:
        names = (f"upgrade-edits{f'-{n}' if n > 1 else ''}.diff" for n in itertools.count(1))
        path = workspace.state / next(n for n in names if not (workspace.state / n).exists())
        write_atomically(path, diff)
        progress.warn(f"the edits that were in snapshot/tree are kept in {path}")
    return edits


def _report(
    workspace: Workspace,
    old: Snapshot,
    version: str,
    steps: list[Replayed],
    before: Plan,
    new: Files,
) -> Upgraded:
    for step in steps:
        if step.is_assumed:
            progress.warn(
                f"{step.old} had nothing to do in sglang {old.lock.version} and does not fit "
                f"{version}, so it stays left out; check that {version} does not need it"
            )
    with progress.task("comparing the releases"):
        upstream = upstream_changes(before.tree, new)
    path = workspace.state / "upstream-changes.diff"
    write_atomically(path, "".join(change.diff for change in upstream).encode())
    rows = (
        UpgradedStep(
            s.old.series.name, s.old.step.name, s.outcome, s.variant, tuple(s.carried.moves)
        )
        for s in steps
    )
    conflicts = tuple(steps[-1].carried.conflicts if steps else ())
    diff = path if upstream else None
    return Upgraded(old.lock.version, version, tuple(rows), conflicts, tuple(upstream), diff)
