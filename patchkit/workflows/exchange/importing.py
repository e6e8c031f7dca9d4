"""import: turn other people's patches into steps of a series."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath

from patchkit import progress
from patchkit.diffs import limits, make_diff
from patchkit.diffs.applying import apply_parts
from patchkit.diffs.decoding import decode
from patchkit.diffs.locating import locate, made_in_clone
from patchkit.diffs.model import Part, Patch, has_id
from patchkit.errors import BadInput, DoesNotFit, PatchkitError
from patchkit.files import Changes, Files, Overlay
from patchkit.series import available, plan, resolve
from patchkit.series.edit import editing
from patchkit.series.model import check_name
from patchkit.snapshot import Snapshot, exclusive
from patchkit.snapshot.parking import require_no_upgrade
from patchkit.workflows.exchange.patch_inputs import read_inputs
from patchkit.workspace import Workspace


@dataclass(frozen=True)
class ImportedPatch:
    source: str
    step: str | None
    """None for a patch that touches nothing in the package."""
    files: tuple[str, ...]
    left_out: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Imported:
    series: str
    patches: tuple[ImportedPatch, ...]
    stack: tuple[str, ...]
    """The series, in order, with which the new steps were seen to fit."""


@dataclass(frozen=True)
class _Incoming:
    file: str
    patch: Patch

    def __str__(self) -> str:
        return f'{self.file}, "{self.patch.subject}"' if self.patch.subject else self.file

    @property
    def why(self) -> str:
        return f"{self.patch.subject or self.file}\n\n{self.patch.body}".strip()


@dataclass(frozen=True)
class _Fitted:
    left_out: list[str]
    files: list[str] = field(default_factory=list)
    diff: bytes = b""


def import_patches(
    workspace: Workspace, specs: Sequence[str], name: str, *, why: str | None = None
) -> Imported:
    """Append a step to the series `name` for each patch. If one does not fit, none is added."""
    check_name(name, "series")
    incoming = []
    for file in read_inputs(specs):
        with _about(file.name):
            incoming += [_Incoming(file.name, patch) for patch in decode(file.data)]
    Snapshot.open(workspace)  # Without a snapshot, fail before the lock makes its folder.
    with exclusive(workspace):
        require_no_upgrade(workspace)
        snapshot = Snapshot.open(workspace)
        stack, fitted = _fit_somewhere(snapshot, name, incoming)
        if not any(fit.diff for fit in fitted):
            outside = [path for fit in fitted for path in fit.left_out]
            raise BadInput(
                "nothing to import: "
                + (
                    f"every file is outside the package ({_some(outside)})"
                    if outside
                    else "no diff"
                ),
                "only files below python/sglang/ are installed, so only they can be patched.",
            )
        patches = []
        with editing(workspace, name) as editor:
            for item, fit in zip(incoming, fitted, strict=True):
                step = None
                if fit.diff:
                    step = editor.free_name(item.patch.subject or PurePath(item.file).stem)
                    editor.add_diff(step, why or item.why, fit.diff)
                report = tuple(fit.files), tuple(fit.left_out), item.patch.notes
                patches.append(ImportedPatch(str(item), step, *report))
            stack = _still_fitting(snapshot, stack, name)
    return Imported(name, tuple(patches), tuple(stack))


def _still_fitting(snapshot: Snapshot, stack: list[str], name: str) -> list[str]:
    """The new steps may have taken the place of a step in a series above theirs."""
    if stack[-1] != name:
        try:
            plan(snapshot.base(), resolve(snapshot.workspace, stack), version=snapshot.lock.version)
        except DoesNotFit as error:
            progress.warn(f"with these patches below it, {error.message}")
            return stack[: stack.index(name) + 1]
    return stack


def _fit_somewhere(
    snapshot: Snapshot, name: str, incoming: list[_Incoming]
) -> tuple[list[str], list[_Fitted]]:
    """Patches are made on the tree that the user sees, or else on the pristine one."""
    applied = snapshot.applied()
    below = applied[: applied.index(name)] if name in applied else applied
    try:
        return applied if name in applied else [*below, name], _fit(snapshot, below, name, incoming)
    except DoesNotFit as error:
        if not below:
            raise
        try:
            fitted = _fit(snapshot, [], name, incoming)
        except DoesNotFit:
            raise error from None
        progress.warn(f"{name} fits alone, but not on top of {', '.join(below)}: {error.message}")
        return [name], fitted


def _fit(
    snapshot: Snapshot, below: list[str], name: str, incoming: list[_Incoming]
) -> list[_Fitted]:
    names = [*below, name] if name in available(snapshot.workspace) else below
    stack = resolve(snapshot.workspace, names)
    tree = plan(snapshot.base(), stack, version=snapshot.lock.version).tree
    fitted = []
    in_clone = made_in_clone(part for item in incoming for part in item.patch.parts)
    with progress.task("importing", len(incoming)) as advance:
        for item in incoming:
            with _about(str(item)):
                fitted.append(_fit_one(item.patch, tree, in_clone))
            advance(1)
    return fitted


def _fit_one(patch: Patch, tree: Overlay, in_clone: bool) -> _Fitted:
    parts, left_out = locate(patch.parts, tree, series_in_clone=in_clone)
    if not parts:
        return _Fitted(left_out)
    changes = apply_parts(parts, tree)
    _check_encoding(parts, changes, tree)
    diff = make_diff(tree, changes)
    limits.check_size(len(diff))
    limits.check_lines(diff.count(b"\n"))
    tree.update(changes)
    return _Fitted(left_out, sorted(changes), diff)


def _check_encoding(parts: list[Part], changes: Changes, before: Files) -> None:
    """A patch that an editor saved in a legacy encoding would spoil a UTF-8 file."""
    for part in {part.name: part for part in parts if part.hunks}.values():
        old, new = before.get(part.old) if part.old else None, changes.get(part.name)
        was_text = _is_utf8(old.data) if old else part.name.endswith(".py")
        if new and was_text and not _is_utf8(new.data) and not has_id(new.data, part.new_id):
            raise BadInput(
                f"{part.name}: the patch adds text in another encoding than the file's UTF-8",
                "convert it, as with `iconv -f cp1252 -t utf-8`.",
            )


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:10]) + (f" and {len(paths) - 10} more" if len(paths) > 10 else "")


@contextmanager
def _about(source: str) -> Iterator[None]:
    try:
        yield
    except PatchkitError as error:
        advice = error.hint or "check that the patch is whole, and made for the snapshot's release."
        raise type(error)(f"{source}: {error.message}", f"nothing was changed; {advice}") from None
