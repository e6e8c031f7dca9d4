"""import --update: make a series follow a vendor's revised patches, and keep its own steps."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from patchkit import progress, tomlfile
from patchkit.errors import Refused
from patchkit.files import read_file, write_atomically
from patchkit.patch_import.fitting import (
    Fitted,
    Fitter,
    Incoming,
    read_incoming,
    require_changes,
)
from patchkit.series import Series, available, run_step
from patchkit.series.catalog import find
from patchkit.series.edit import Editor, editing
from patchkit.series.hashing import series_hash
from patchkit.series.model import MANIFEST
from patchkit.series.step_text import StepTexts, free_name
from patchkit.snapshot import Snapshot
from patchkit.workflows.exchange import importing
from patchkit.workflows.exchange.importing import Imported, ImportedPatch
from patchkit.workflows.exchange.matching import Existing, Matches, match
from patchkit.workflows.exchange.provenance import (
    Provenance,
    diff_hash,
    read_provenance,
    text_hash,
    write_provenance,
)
from patchkit.workspace import Workspace


@dataclass
class _Slot:
    """A step of the series after the update: the vendor's if it has an `item`, else the user's."""

    item: Incoming | None
    old: Existing | None
    origin: str = ""
    fit: Fitted = field(default_factory=Fitted)
    variant: str | None = None
    outcome: str = "unchanged"


def update_patches(
    workspace: Workspace, specs: Sequence[str], name: str, *, why: str | None = None
) -> Imported:
    """Add, change, reorder and remove imported steps to match `specs`: all of it, or nothing."""
    if name not in available(workspace):
        return importing.import_patches(workspace, specs, name, why=why)
    incoming = read_incoming(specs, workspace.root)
    with importing.locked(workspace) as snapshot:
        series = find(workspace, name)
        existing, as_read = _existing(workspace, series), series_hash([series])
        slots = _arrange(incoming, existing, match(incoming, existing, workspace.root))
        stack, _ = importing.fit_somewhere(
            snapshot, name, lambda below: _fit(snapshot, below, series, slots)
        )
        if not any(slot.old and slot.item for slot in slots):
            require_changes([slot.fit for slot in slots if slot.item])
        staying = {slot.old for slot in slots if slot.outcome != "left out"}
        removed = [old for old in existing if old not in staying]
        for old in [*removed, *(slot.old for slot in slots if slot.outcome == "changed")]:
            if old and old.is_edited:
                raise Refused(
                    f'you have edited step "{old.step.name}", and the vendor has changed or '
                    "dropped its patch",
                    f"nothing was changed. Move {series.folder / old.imported} away and take the "
                    f"step out of {MANIFEST}; update; then make your edit a step of its own.",
                )
        if series.is_outdated() or series_hash([series]) != as_read:
            raise Refused(f"{name} was edited meanwhile", "nothing was changed. Run it again.")
        with editing(workspace, name) as editor:
            patches = _write(workspace, editor, existing, slots, removed, why)
            stack = importing.still_fitting(snapshot, stack, name)
    return Imported(name, patches, tuple(stack), tuple(old.step.name for old in removed))


def _existing(workspace: Workspace, series: Series) -> list[Existing]:
    provenance, found = read_provenance(workspace, series.folder), []
    for step in series.steps:
        diffs = {a.variant: os.path.relpath(a.diff, series.folder) for a in step.actions if a.diff}
        if path := next((path for path in diffs.values() if path in provenance), None):
            is_edited = diff_hash(read_file(series.folder / path).data) != provenance[path].diff
            found.append(Existing(step, diffs, path, provenance[path], is_edited))
        else:
            found.append(Existing(step, diffs))
    return found


def _arrange(incoming: list[Incoming], existing: list[Existing], matches: Matches) -> list[_Slot]:
    """The vendor's patches in their order. Any other step stays behind the one it followed."""
    matched = set(matches.steps.values())
    vendors = [o for o in existing if o in matched or o.origin in matches.revised]
    following: dict[Existing | None, list[_Slot]] = {old: [] for old in [None, *matched]}
    last: list[_Slot] = []  # What followed all of the vendor's steps follows its new ones too.
    group, dropped = following[None], set(vendors) - matched
    for old in existing:
        if old in matched:
            group = following[old]
        elif old not in dropped:
            group.append(_Slot(None, old))
        if vendors and old is vendors[-1]:
            group = last
    slots = following[None]
    for index, item in enumerate(incoming):
        own = matches.steps.get(index)
        # Unless its source came in whole, a step remains that source's.
        origin = own.origin if own and own.origin not in matches.revised else ""
        slots += [_Slot(item, own, origin or item.input.origin), *(following[own] if own else ())]
    return slots + last


def _fit(snapshot: Snapshot, below: list[str], series: Series, slots: list[_Slot]) -> None:
    tree = importing.tree_of(snapshot, [*below, *series.requires])
    fitter = Fitter(tree, [slot.item for slot in slots if slot.item])
    for slot in slots:
        item, old = slot.item, slot.old
        stored = run_step(series, old.step, tree) if old else None
        slot.variant = stored.variant if stored else None
        if item and not (old and stored and _keeps(item, old, bool(stored.changes), stored.error)):
            slot.fit = fitter.fit(item)
            same = stored and not stored.error and stored.changes == slot.fit.changes
            outcome = "added" if not old else "unchanged" if same else "changed"
            slot.outcome = outcome if slot.fit.changes else "left out"
        elif stored:
            slot.fit, slot.outcome = Fitted(stored.changes), "unchanged"
            tree.update(stored.changes)
            with fitter.trying(f"your {stored}"):
                if stored.error:
                    raise stored.error
    fitter.finish()


def _keeps(item: Incoming, old: Existing, has_effect: bool, error: object) -> bool:
    """Whether to keep a step: its patch is the same, yet it has edits, variants or no effect."""
    has_moved_on = old.is_edited or len(old.step.actions) > 1 or not (has_effect or error)
    return has_moved_on and old.record is not None and old.record.patch == item.digest


def _write(
    workspace: Workspace,
    editor: Editor,
    existing: list[Existing],
    slots: list[_Slot],
    removed: list[Existing],
    why: str | None,
) -> tuple[ImportedPatch, ...]:
    provenance = read_provenance(workspace, editor.folder)
    before = StepTexts.split(tomlfile.read_text(editor.folder / MANIFEST), len(existing))
    texts = dict(zip(existing, before.steps, strict=True))
    after = StepTexts(before.head, [])
    taken = {slot.old.step.name for slot in slots if slot.old and not slot.item}
    in_use = {path for old in existing if old not in removed for path in old.diffs.values()}
    for gone in removed:
        for path in set(gone.diffs.values()) - in_use:
            _replace(workspace, editor, gone, path, None)
    patches = []
    for slot in slots:
        item, old, name = slot.item, slot.old, None
        if old and not item:
            after.steps.append(texts[old])
        elif item and slot.outcome != "left out":
            taken.add(name := free_name(item.title(numbered=True), taken))
            if old:
                path = old.diffs.get(slot.variant) or old.imported or min(old.diffs.values())
            else:
                path = editor.free_path("diffs", name, ".diff")
            if slot.outcome != "unchanged":
                _replace(workspace, editor, old, path, slot.fit.diff)
            if old is None:
                after.add(name, why or item.why, diff=path)
            else:
                is_vendors = old.record and old.record.why == text_hash(old.step.why)
                after.add_edited(texts[old], name, item.why if is_vendors else None)
                provenance.pop(old.imported, None)
            entry = Provenance.of(item, read_file(editor.folder / path).data)
            if old and old.record and slot.outcome == "unchanged":
                path, entry = old.imported, replace(entry, diff=old.record.diff)
            provenance[path] = replace(entry, origin=slot.origin)
        if item:
            patches.append(ImportedPatch.of(item, slot.fit, name, slot.outcome))
    editor.write(MANIFEST, after.joined().encode())
    write_provenance(editor, provenance)
    return tuple(patches)


def _replace(
    workspace: Workspace, editor: Editor, old: Existing | None, path: str, diff: bytes | None
) -> None:
    """Write or delete a diff. Back it up first unless `import` is known to have written it."""
    if old and path != old.imported:
        data = read_file(editor.folder / path).data
        kept = workspace.state / "replaced" / f"{Path(path).stem}-{diff_hash(data)[:8]}.diff"
        write_atomically(kept, data)
        progress.warn(f'the former diff of step "{old.step.name}" is kept in {kept}')
    editor.write(path, diff)
