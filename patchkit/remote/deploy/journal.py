"""The switch from old files and flags to new ones, which any later command can finish or undo.

The old and the new version of every file (its two sides) are put in the work folder before the
journal is written, and stay there until the transaction ends. So a switch to either side can be
repeated any number of times.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from patchkit.errors import CheckFailed, Refused
from patchkit.remote.deploy import disk, exchange, flag_switch
from patchkit.remote.deploy.flag_switch import FlagChange
from patchkit.remote.deploy.store import FORMAT, FORMAT_WITH_FLAGS, read_document
from patchkit.remote.site import bytecode, manifest
from patchkit.remote.site.install import Install

Side = Literal["old", "new"]


class Replacement(NamedTuple):
    target: Path
    data: bytes | None
    rights: disk.Rights | None = None
    pyc: bytes | None = None


class FileSwitch(NamedTuple):
    """`path` is relative to the package's parent; `old` and `new` are as `state_of` gives them."""

    number: int
    path: str
    old: str | None
    new: str | None


class Purpose(NamedTuple):
    restarts: bool
    is_rollback: bool


def state_of(path: Path) -> str | None:
    """A file's hash and whether it is executable, or None if there is no file."""
    digest = manifest.file_hash(path)
    return digest and digest + ("x" if manifest.is_executable(path.stat()) else "")


class SwitchJournal:
    def __init__(
        self,
        install: Install,
        steps: Sequence[FileSwitch],
        flags: Sequence[FlagChange],
        purpose: Purpose,
    ) -> None:
        self.purpose = purpose
        self._flags = flags
        self._root = install.package.parent
        self._package = install.package
        self._work = install.state / "work"
        self._twin = self._work / "twin"
        inside = f"{install.package.name}/"
        self._files = [step for step in steps if step.path.startswith(inside)]
        # RECORD and the history lie outside the package, and follow it.
        self._metadata = [step for step in steps if not step.path.startswith(inside)]

    @classmethod
    def begin(
        cls,
        install: Install,
        changes: Sequence[Replacement],
        flags: Sequence[FlagChange],
        purpose: Purpose,
    ) -> SwitchJournal:
        work = install.state / "work"
        steps = [
            FileSwitch(
                number,
                os.path.relpath(change.target, install.package.parent),
                *_stage(change, work, number),
            )
            for number, change in enumerate(changes)
        ]
        disk.sync_files(work.glob("*.new*"))
        document = {
            "format": FORMAT_WITH_FLAGS if flags else FORMAT,
            **purpose._asdict(),
            "steps": [step._asdict() for step in steps],
            "flags": [change._asdict() for change in flags],
        }
        disk.write(work / "journal.json", json.dumps(document).encode())
        disk.sync_folder(work)
        return cls(install, steps, flags, purpose)

    @classmethod
    def find(cls, install: Install) -> SwitchJournal | None:
        for name in ("journal.json", "undo.json"):
            if document := read_document(install.state / "work" / name):
                steps = [FileSwitch(**step) for step in document["steps"]]
                flags = [FlagChange(**change) for change in document.get("flags", ())]
                purpose = Purpose(document["restarts"], document["is_rollback"])
                return cls(install, steps, flags, purpose)
        return None

    @property
    def undoing(self) -> bool:
        return (self._work / "undo.json").exists()

    def reached_new(self) -> bool:
        """Whether the whole package is on the new side. A file edited since counts for neither."""
        states = [
            (step, state_of(self._root / step.path)) for step in self._files or self._metadata
        ]
        return (
            not self.undoing
            and any(now == step.new for step, now in states)
            and not any(now == step.old != step.new for step, now in states)
        )

    def forward(self) -> str:
        """Switch to the new side. Returns the kind of switch: "exchange" or "journal"."""
        self._put_flags_between("new")
        folder = self._exchange("new")
        try:
            self._switch_rest("new", exchanged=folder is not None)
            for step in (*self._files, *self._metadata):
                if state_of(self._root / step.path) != step.new:
                    raise changed_meanwhile(step.path)
            flag_switch.put(self._flags, "new")
        except OSError:
            if folder:  # The old folder is still whole, and putting it back needs no space.
                self._put_flags_between("old")
                exchange.exchange(self._twin, folder)
            raise
        return "exchange" if folder else "journal"

    def back(self) -> None:
        # A rename needs no free space.
        if not self.undoing:
            os.rename(self._work / "journal.json", self._work / "undo.json")
        self._put_flags_between("old")
        self._switch_rest("old", exchanged=self._exchange("old") is not None)
        flag_switch.put(self._flags, "old")

    def complete(self) -> None:
        """Bring RECORD, the history and the flags up to a package that has `reached_new`."""
        self._switch_rest("new", exchanged=False)
        flag_switch.put(self._flags, "new")

    def _put_flags_between(self, side: Side) -> None:
        """Before the files switch to `side`, give each service flags that both sides accept."""
        if not self._files_are(side):
            due = [f for f in self._flags if f.between != (f.old if side == "new" else f.new)]
            flag_switch.put(due, "between")

    def _files_are(self, side: Side) -> bool:
        return all(state_of(self._root / step.path) == getattr(step, side) for step in self._files)

    def _switch_rest(self, side: Side, *, exchanged: bool) -> None:
        """Switch, one file at a time, whatever an exchange has not switched."""
        if exchanged:
            self._prune(side, self._package, self._package)
        else:
            self._put_all(side, self._package, self._package)
        for step in self._metadata:
            self._put(step, side, self._root / step.path)
        for folder in {(self._root / step.path).parent for step in (*self._files, *self._metadata)}:
            disk.sync_folder(folder)

    def close(self) -> None:
        """End the transaction. What is left in the work folder can be deleted."""
        for name in ("journal.json", "undo.json"):
            disk.remove(self._work / name)

    def _exchange(self, side: Side) -> Path | None:
        """Swap the changed folder atomically.

        Return it, or None if no swap was needed or possible.
        """
        if self._files_are(side):
            return None
        # The smallest folder that holds every change makes the fewest links.
        folder = self._root / os.path.commonpath([os.path.dirname(s.path) for s in self._files])
        while not folder.is_dir():
            folder = folder.parent
        try:
            disk.remove_tree(self._twin)
            exchange.make_twin(folder, self._twin)
            self._put_all(side, folder, self._twin)
            exchange.exchange(self._twin, folder)
        except OSError as error:
            if side == "new" and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            return None
        disk.sync_folder(folder.parent)
        return folder

    def _put_all(self, side: Side, folder: Path, place: Path) -> None:
        """Switch the files of `folder`. They lie under `place`, which is the folder or its twin."""
        # Removals go first: a file may give way to a folder of the same name.
        for step in self._files:
            if getattr(step, side) is None:
                self._put(step, side, place / (self._root / step.path).relative_to(folder))
        self._prune(side, folder, place)
        for step in self._files:
            if getattr(step, side) is not None:
                self._put(step, side, place / (self._root / step.path).relative_to(folder))

    def _prune(self, side: Side, folder: Path, place: Path) -> None:
        """Remove emptied folders, which would still import as namespace packages."""
        for step in self._files:
            if getattr(step, side) is None:
                emptied = (self._root / step.path).parent.relative_to(folder)
                disk.prune(place / emptied / "__pycache__", place)

    def _put(self, step: FileSwitch, side: Side, target: Path) -> None:
        disk.forget_partial(target)
        now, wanted = state_of(target), getattr(step, side)
        if now not in (step.old, step.new):
            return  # Someone has edited or reinstalled it since. Leave their version.
        source, pyc = (self._work / f"{step.number}.{side}{end}" for end in ("", ".pyc"))
        cache = Path(bytecode.cache_of(str(target)))
        if target.suffix == ".py":
            disk.forget_partial(cache)
            for stale in bytecode.caches_of(target):
                if not disk.same_file(stale, pyc):
                    disk.remove(stale)
        if wanted is None:
            disk.remove(target)
        elif now != wanted:
            disk.place(source, target)
        if pyc.exists():
            disk.place(pyc, cache)


def changed_meanwhile(path: str) -> Refused:
    return Refused(f"{path} changed during the deployment", "run the command again.")


def _stage(change: Replacement, work: Path, number: int) -> tuple[str | None, str | None]:
    """Put the old and the new version of a file in the work folder, and return their states."""
    old, new = work / f"{number}.old", work / f"{number}.new"
    before = state_of(change.target)
    if before:
        disk.duplicate(change.target, old)
        cache = Path(bytecode.cache_of(str(change.target)))
        if change.target.suffix == ".py" and cache.is_file():
            disk.duplicate(cache, work / f"{old.name}.pyc")
    if change.data is None:
        return before, None
    rights = change.rights or disk.Rights.beside(change.target)
    disk.create(new, change.data, rights, sync=False)
    if manifest.read(new) != change.data:
        raise CheckFailed(f"{change.target.name} did not read back as written", "check the disk.")
    if change.pyc:
        disk.create(work / f"{new.name}.pyc", change.pyc, rights.with_execute(False), sync=False)
    return before, state_of(new)
