"""The state of a host's package: what was installed, what is deployed, and what was edited."""

from __future__ import annotations

from functools import cached_property
from typing import Literal

from patchkit.errors import CheckFailed, PatchkitError
from patchkit.remote.deploy.store import (
    DeployedFile,
    Deployment,
    History,
    Store,
    hash_of,
    read_history,
)
from patchkit.remote.site import manifest, record
from patchkit.remote.site.install import Install
from patchkit.remote.site.manifest import Manifest


class PackageState:
    def __init__(self, install: Install) -> None:
        self.install = install
        self.store = Store(install)
        self._record = install.record.read_bytes() if install.record else None
        history = read_history(install.state)
        last = history.last
        self.wiped = last if last and self._is_wiped(last) else None
        self.history = History([]) if self.wiped else history
        self.current = None if self.wiped else last
        self.files: dict[str, DeployedFile] = self.current["files"] if self.current else {}

    def side(self, which: Literal["new", "original"]) -> dict[str, str | None]:
        return {path: hash_of(file[which]) for path, file in self.files.items()}

    @cached_property
    def original_record(self) -> bytes | None:
        """RECORD as the installer wrote it."""
        digest = self.current["original_record"] if self.current and self.files else None
        if self._record is None or self.install.record is None:
            return None
        if digest and (data := self.store.get(digest)) is not None:
            return data
        copy = record.copy_beside(self.install.record)
        if record.lists(self._record, copy) and (data := manifest.read(copy)) is not None:
            return data
        if digest:
            raise lost_content("RECORD")
        return self._record

    def unrecorded(self) -> list[str]:
        """The files that are patched although the history of their deployment is lost."""
        if self.current or self._record is None or self._record == self.original_record:
            return []
        patched = manifest.differences(self.pristine, record.hashes(self._record))
        return [path for path in patched if self.found.get(path) != self.pristine.get(path)]

    @cached_property
    def found(self) -> Manifest:
        """The hashes of the files as they are now, without the compiled ones."""
        return manifest.scan(self.install.package)

    @cached_property
    def pristine(self) -> Manifest:
        """What was installed. Without a RECORD, that is whatever patchkit did not put there."""
        if self.original_record is None:
            return manifest.overlaid(self.found, self.side("original"))
        return record.hashes(self.original_record)

    def drift(self) -> dict[str, str]:
        """How the files differ from the installation with the deployment on it."""
        expected = manifest.overlaid(self.pristine, self.side("new"))
        return manifest.differences(manifest.portable(expected), self.found)

    def _is_wiped(self, deployment: Deployment) -> bool:
        files = deployment["files"]
        now = {path: manifest.file_hash(self.install.package / path) for path in files}
        intact = [now[path] == hash_of(file["new"]) for path, file in files.items()]
        moved_on = deployment["version"] != self.install.version
        if self._record is None:
            # A file that is neither ours nor the original was edited, which wipes nothing.
            undone = any(now[path] == hash_of(file["original"]) for path, file in files.items())
            return not any(intact) and (undone or moved_on)
        reinstalled = manifest.sha256(self._record) != deployment["record"]
        return moved_on or (reinstalled and not all(intact))


def lost_content(path: str) -> PatchkitError:
    return CheckFailed(
        f"the stored copy of {path} is missing or damaged",
        "reinstall SGLang with pip, and push again.",
    )
