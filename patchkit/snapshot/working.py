"""Find how the working files of snapshot/tree differ from a commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from patchkit.files import MAX_FILE_BYTES, Changes, FolderFiles, is_private, shown
from patchkit.snapshot.backups import is_backup
from patchkit.snapshot.commit import CommitFiles
from patchkit.snapshot.repository import Repository

_TRACKED = "H"


@dataclass
class WorkingChanges:
    edits: Changes = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """New files that do not count as edits, as they are shown, each with the reason."""


def compare(git: Repository, commit: CommitFiles, folders: Sequence[str]) -> WorkingChanges:
    working, found = FolderFiles(git.root), WorkingChanges()
    for path in _suspects(git, commit.commit, folders):
        is_new = path not in commit.paths()
        if is_new and is_backup(path):
            found.left_out[shown(path)] = "a backup"
        elif is_new and _size(working.folder / path) > MAX_FILE_BYTES:
            found.left_out[shown(path)] = f"over {MAX_FILE_BYTES >> 20} MiB"
        elif is_new and is_private(git.root / path, git.root / path.partition("/")[0]):
            found.left_out[shown(path)] = "private: others cannot read it"
        elif (file := working.get(path)) != commit.get(path):
            found.edits[path] = file
    return found


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _suspects(git: Repository, commit: str, folders: Sequence[str]) -> list[str]:
    """The paths whose size or time says that they may have changed. The caller compares bytes."""
    names = git.names("diff-index", "--name-only", commit, "--", *folders)
    # `git status` hides the backups that end in a tilde, but patchkit names them.
    ignored = [f"--exclude-from={git.folder / 'info' / 'exclude'}", "--exclude=!*~"]
    for entry in git.names("ls-files", "-v", "--cached", "--others", *ignored, "--", *folders):
        # Any other tag is a new file, or one that git was told to skip (`--assume-unchanged`).
        tag, _, name = entry.partition(" ")
        if tag == _TRACKED:
            continue
        # git does not look into a nested repository, or behind a link to a folder.
        folder = git.root / name
        below = FolderFiles(folder).paths() if folder.is_dir() else None
        names += [name] if below is None else [f"{name.rstrip('/')}/{path}" for path in below]
    return sorted(set(names))
