"""Read the snapshot, and rewrite the steps on top of its base."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from patchkit.errors import BadInput, Refused
from patchkit.files import (
    PACKAGE,
    PARTIAL,
    Changes,
    File,
    Files,
    FolderFiles,
    Overlay,
    write_changes,
)
from patchkit.snapshot.history import write_history
from patchkit.snapshot.lock import Lock
from patchkit.snapshot.parking import require_no_upgrade
from patchkit.snapshot.record import Record
from patchkit.snapshot.replace import OWN, exclusive, is_unsettled, write_metadata
from patchkit.snapshot.sealed import SealedGit
from patchkit.workspace import Workspace

_PREFIX = f"{PACKAGE}/"


@dataclass(frozen=True)
class _Tag:
    commit: str
    record: Record


class CommitFiles:
    """The package as one commit holds it."""

    def __init__(self, repository: SealedGit, commit: str) -> None:
        self._repository, self._commit = repository, commit
        self._working = FolderFiles(repository.folder.parent / PACKAGE)

    @cached_property
    def entries(self) -> dict[str, tuple[str, bool]]:
        """Each file's git blob id and whether it is executable."""
        lines = (
            line.split("\t", 1) for line in self._repository.names("ls-tree", "-r", self._commit)
        )
        return {
            path.removeprefix(_PREFIX): (info.rpartition(" ")[2], info.startswith("100755"))
            for info, path in lines
        }

    def paths(self) -> Collection[str]:
        return self.entries.keys()

    def get(self, path: str) -> File | None:
        if path not in self.entries:
            return None
        blob, executable = self.entries[path]
        # Most working files are this very blob, and hashing one is quicker than asking git.
        file = self._working.get(path)
        if file and hashlib.sha1(b"blob %d\0%s" % (len(file.data), file.data)).hexdigest() == blob:
            return File(file.data, executable)
        return File(self._repository.blob(blob), executable)


class Snapshot:
    """The tags `base` and `applied` are the truth. Commits made by hand count as unsaved edits."""

    def __init__(self, workspace: Workspace, lock: Lock) -> None:
        self.workspace = workspace
        self.lock = lock
        self.root = workspace.snapshot / "tree"
        self.package = self.root / PACKAGE
        self._git = SealedGit(self.root)
        self._commits: dict[str, CommitFiles] = {}
        self._read_tags()

    @classmethod
    def find(cls, workspace: Workspace) -> Snapshot | None:
        """The workspace's snapshot, after settling whatever a killed command left half done."""
        if is_unsettled(workspace):
            with exclusive(workspace):
                pass
        if (lock := Lock.read(workspace.snapshot / "tree" / OWN)) is None:
            return None
        snapshot = cls(workspace, lock)
        if "pending" in snapshot._tags:
            with exclusive(workspace):
                snapshot._complete_pending()
        return snapshot

    @classmethod
    def open(cls, workspace: Workspace) -> Snapshot:
        if snapshot := cls.find(workspace):
            return snapshot
        source = "" if Lock.read(workspace.snapshot) else " --from SOURCE"
        raise BadInput(f"there is no snapshot in {workspace.root}", f"run `patchkit pull{source}`.")

    @property
    def record(self) -> Record:
        return self._tags["applied"].record

    @property
    def tree_id(self) -> str:
        """Names the applied tree's exact content. Unsaved edits are no part of it."""
        return (
            self._git.run("rev-parse", f"{self._tags['applied'].commit}^{{tree}}").decode().strip()
        )

    @property
    def metadata(self) -> dict[str, bytes]:
        """The dist-info files of what was pulled, by name. A source checkout has none."""
        files = FolderFiles(self.root / OWN / "metadata")
        names = files.paths() if files.folder.exists() else ()
        return {name: file.data for name in names if (file := files.get(name))}

    def applied(self) -> list[str]:
        return list(self.record.series)

    def base(self) -> CommitFiles:
        return self._files("base")

    def head(self) -> Overlay:
        """The base with the applied series; `.changes` is what they changed."""
        return Overlay(self.base(), self._between("base", "applied"))

    def holds(self, files: Files) -> bool:
        """Whether `files` is exactly the base."""
        if files is (base := self.base()):
            return True
        paths = base.paths()
        return set(files.paths()) == set(paths) and all(files.get(p) == base.get(p) for p in paths)

    def edits(self) -> Changes:
        """How the working files differ from the applied tree."""
        commit = self._tags["applied"].commit
        # git lists the suspects by size and time; their bytes decide.
        suspects = self._git.names("diff-index", "--name-only", commit, "--", PACKAGE)
        leftovers = f"--exclude-from={self._git.folder / 'info' / 'exclude'}"
        for name in self._git.names("ls-files", "--others", leftovers, "--", PACKAGE):
            # git does not look into a nested repository, or behind a link to a folder.
            folder = self.root / name
            below = FolderFiles(folder).paths() if folder.is_dir() else None
            suspects += [name] if below is None else [f"{name.rstrip('/')}/{p}" for p in below]
        working, head = FolderFiles(self.package), self._files("applied")
        paths = sorted({name.removeprefix(_PREFIX) for name in suspects})
        return {path: file for path in paths if (file := working.get(path)) != head.get(path)}

    def require_saved(self) -> None:
        require_no_upgrade(self.workspace)
        if edits := list(self.edits()):
            more = f" and {len(edits) - 5} more" if len(edits) > 5 else ""
            raise Refused(
                f"snapshot/tree has unsaved edits: {', '.join(edits[:5])}{more}",
                "nothing was changed. `patchkit diff --unsaved` shows them, `patchkit save` keeps "
                "them, and `patchkit apply --discard-edits` drops them.",
            )

    def relock(self, origin: str, python: str | None, metadata: dict[str, bytes]) -> None:
        """Record another origin of the same package, and its dist-info if there was none."""
        if not self.metadata:
            write_metadata(self.root, metadata)
        self.lock = replace(self.lock, origin=origin, python=python)
        for folder in (self.root / OWN, self.workspace.snapshot):
            self.lock.write(folder)

    def rerecord(self, record: Record) -> None:
        """Change the record of what is applied, and no file."""
        with exclusive(self.workspace):
            write_history(self._git, self._tags["applied"].commit, [], {"applied": record})
            self._read_tags()

    def rewrite(
        self, commits: Sequence[tuple[str, Changes]], record: Record, *, over_edits: bool = False
    ) -> None:
        """Make the tree the base plus `commits`. The tag `applied` moves last.

        Unsaved edits refuse it, unless `over_edits` is set: then they are overwritten.
        """
        with exclusive(self.workspace):
            self._read_tags()
            if not over_edits:
                self.require_saved()
            edits = self.edits() if over_edits else {}
            # Within a commit deletions go first: a file may give way to a folder of its name.
            history = [
                (message, sorted(changes.items(), key=lambda change: change[1] is not None))
                for message, changes in commits
            ]
            write_history(self._git, self._tags["base"].commit, history, {"pending": record})
            self._read_tags()
            working, new = FolderFiles(self.package), self._files("pending")
            wanted = self._between("applied", "pending") | {path: new.get(path) for path in edits}
            writes = _differing(wanted, working)
            before = {path: working.get(path) for path in writes}
            try:
                write_changes(self.package, writes)
            except BaseException:
                write_changes(self.package, _differing(before, working))
                self._finish("applied")
                raise
            self._finish("pending")

    def _complete_pending(self) -> None:
        """Write the files that a killed rewrite had not reached, but none edited since."""
        self._read_tags()
        if "pending" in self._tags:
            working, old = FolderFiles(self.package), self._files("applied")
            planned = self._between("applied", "pending")
            due = {path: new for path, new in planned.items() if working.get(path) == old.get(path)}
            for leftover in self.package.rglob(PARTIAL):
                leftover.unlink()
            write_changes(self.package, due)
            self._finish("pending")

    def _finish(self, tag: str) -> None:
        commit = self._tags[tag].commit
        (self._git.folder / "index.lock").unlink(missing_ok=True)  # Left by a killed command.
        self._git.run("read-tree", "--reset", commit)
        with self._git.feeding("update-ref", "--stdin") as commands:
            commands.write(f"update refs/heads/main {commit}\n".encode())
            commands.write(f"update refs/tags/applied refs/tags/{tag}\n".encode())
        self._git.run("update-ref", "-d", "refs/tags/pending")
        self._read_tags()

    def _read_tags(self) -> None:
        fields = "--format=%(refname:short)%00%(*objectname)%00%(contents)"
        names = [f"refs/tags/{name}" for name in ("base", "applied", "pending")]
        rows = self._git.run("for-each-ref", fields, *names).decode().splitlines()
        self._tags = {
            name.rpartition("/")[2]: _Tag(commit, Record.loads(message))
            for name, commit, message in (row.split("\0") for row in rows if row)
        }
        if not {"base", "applied"} <= self._tags.keys():
            raise BadInput(
                f"{self.root} has lost its git tag `base` or `applied`",
                "move that folder away, then run `patchkit pull`.",
            )

    def _files(self, tag: str) -> CommitFiles:
        commit = self._tags[tag].commit
        return self._commits.setdefault(commit, CommitFiles(self._git, commit))

    def _between(self, old: str, new: str) -> Changes:
        commits = (self._tags[old].commit, self._tags[new].commit)
        paths = self._git.names("diff-tree", "-r", "--name-only", f"--relative={_PREFIX}", *commits)
        return {path: self._files(new).get(path) for path in paths}


def _differing(wanted: Changes, files: Files) -> Changes:
    return {path: file for path, file in wanted.items() if files.get(path) != file}
