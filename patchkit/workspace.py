"""Where a project's files are."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from patchkit.errors import BadInput

CONFIG = "patchkit.toml"


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def locate(cls, folder: Path | None = None) -> Self:
        """The workspace that holds the current folder, or else a new one there.

        `folder` is itself the workspace, unless it lies in the series or the snapshot of one.
        """
        if folder is not None and not folder.is_dir():
            raise BadInput(f"{folder} is not a folder", "create it, or correct -C.")
        start = folder.resolve() if folder else Path.cwd()
        for candidate in map(cls, (start, *start.parents)):
            inside = any(map(start.is_relative_to, (candidate.patches, candidate.snapshot)))
            if candidate._exists(start) and (folder is None or inside or candidate.root == start):
                return candidate
        return cls(start)

    def _exists(self, start: Path) -> bool:
        marks = [self.config_file, self.snapshot / "lock.toml", self.snapshot / "tree" / ".git"]
        if start.is_relative_to(self.patches):  # It may not have pulled yet.
            marks += self.patches.glob("*/series.toml")
        return any(map(os.path.exists, marks))

    @property
    def config_file(self) -> Path:
        return self.root / CONFIG

    @property
    def patches(self) -> Path:
        return self.root / "patches"

    @property
    def snapshot(self) -> Path:
        return self.root / "snapshot"

    @property
    def state(self) -> Path:
        """Receipts and other records that belong to this machine. The folder ignores itself."""
        folder = self.root / ".patchkit"
        _ignore(folder, "*")
        keep_private(folder)
        return folder

    def ignore_tree(self) -> bool:
        """Keep snapshot/tree out of the workspace's git. True if it was not ignored before."""
        try:
            return _ignore(self.snapshot, "/.*", "/tree/")
        except OSError:  # A workspace that cannot be written can still be read.
            return False


def keep_private(folder: Path) -> None:
    """Close a folder to other users, since it may hold copies of files that are closed to them."""
    with suppress(OSError):  # A workspace that cannot be written can still be read.
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)


def _ignore(folder: Path, *patterns: str) -> bool:
    """Add the patterns that the folder's .gitignore lacks. True if there were any."""
    path = folder / ".gitignore"
    lines = path.read_bytes().split() if path.exists() else []
    if missing := [pattern for pattern in patterns if pattern.encode() not in lines]:
        folder.mkdir(exist_ok=True)
        with path.open("a") as stream:
            stream.write("\n" * bool(lines) + "\n".join([*missing, ""]))
    return bool(missing)
