"""Where a project's files are."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from patchkit.errors import BadInput

CONFIG = "patchkit.toml"


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def locate(cls, folder: Path | None = None) -> Workspace:
        """`folder`, else the nearest folder upward with a patchkit.toml, else the current one."""
        if folder is not None:
            if not folder.is_dir():
                raise BadInput(f"{folder} is not a folder", "create it, or correct -C.")
            return cls(folder.resolve())
        here = Path.cwd()
        for candidate in (here, *here.parents):
            # Whoever edits the tree stands inside it, with or without a patchkit.toml.
            tree = candidate / "snapshot" / "tree"
            if (candidate / CONFIG).is_file() or here.is_relative_to(tree):
                return cls(candidate)
        return cls(here)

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
        if not (folder / ".gitignore").exists():
            folder.mkdir(exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
        return folder


def cache_dir() -> Path:
    """Wheels, environments and models, shared by every workspace. Safe to delete."""
    if chosen := os.environ.get("PATCHKIT_CACHE"):
        return Path(os.path.expanduser(chosen)).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchkit"
