"""What an unfinished upgrade keeps on disk: the old snapshot, and how far it has come."""

from __future__ import annotations

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from patchkit.errors import BadInput
from patchkit.files import FolderFiles, write_atomically
from patchkit.series.model import MANIFEST
from patchkit.snapshot import parking
from patchkit.workspace import Workspace

FORMAT = 1
_NAME = "state.json"


@dataclass
class Journal:
    origin: str
    series: list[str]
    as_is: bool = False
    phase: str = "parked"
    """Then `switched`, once the snapshot has the new base; or `aborting`."""
    stopped_at: str | None = None
    resolutions: dict[str, str] = field(default_factory=dict)
    """For each step that had a conflict, the diff that the user made of it."""
    manifests: dict[str, str | None] = field(default_factory=dict)
    """The series.toml of each series before it got variants; None if it was a bundled one."""
    listings: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, workspace: Workspace) -> Journal:
        if not parking.is_upgrading(workspace):
            raise BadInput("no upgrade is in progress", "start one with `patchkit upgrade --to`.")
        path = parking.upgrade_folder(workspace) / _NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("format") > FORMAT:
                raise BadInput("a newer patchkit began this upgrade", "finish it with that one.")
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError) as error:
            raise BadInput(
                f"{path} is damaged",
                f"the old snapshot is in {path.parent / 'snapshot'}: move it back to "
                f"{workspace.snapshot}, then delete {path.parent}.",
            ) from error

    def begin(self, workspace: Workspace) -> None:
        """Park the snapshot. The upgrade has begun only once that is complete."""
        partial = _emptied_scratch(workspace)
        parking.park(workspace, Workspace(partial))
        self._write(partial)
        partial.rename(parking.upgrade_folder(workspace))

    def save(self, workspace: Workspace) -> None:
        self._write(parking.upgrade_folder(workspace))

    def _write(self, folder: Path) -> None:
        write_atomically(folder / _NAME, json.dumps({"format": FORMAT, **asdict(self)}).encode())

    def remember_series(self, workspace: Workspace, name: str) -> None:
        folder = workspace.patches / name
        if name not in self.manifests:
            ours = (folder / MANIFEST).exists()
            self.manifests[name] = (
                (folder / MANIFEST).read_bytes().decode("latin-1") if ours else None
            )
            self.listings[name] = list(FolderFiles(folder).paths()) if folder.exists() else []
            self.save(workspace)

    def restore_series(self, workspace: Workspace) -> None:
        """Take out the variants that an interrupted ending had written."""
        for name, manifest in self.manifests.items():
            folder = workspace.patches / name
            if manifest is not None:
                write_atomically(folder / MANIFEST, manifest.encode("latin-1"))
            for path in FolderFiles(folder).paths() if folder.exists() else ():
                ours = manifest is None or path.startswith("diffs/")
                if ours and path not in self.listings[name]:
                    (folder / path).unlink()
        self.manifests, self.listings = {}, {}


def parked(workspace: Workspace) -> Workspace:
    return Workspace(parking.upgrade_folder(workspace))


def end(workspace: Workspace) -> None:
    parking.upgrade_folder(workspace).rename(_emptied_scratch(workspace))
    _emptied_scratch(workspace)


def _emptied_scratch(workspace: Workspace) -> Path:
    scratch = workspace.state / "upgrade.partial"
    if scratch.exists():
        shutil.rmtree(scratch)
    return scratch
