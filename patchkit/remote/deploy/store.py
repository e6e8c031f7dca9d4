"""The host's own account of what was deployed on it, with the originals."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from patchkit.errors import CheckFailed, Refused
from patchkit.remote.deploy import disk
from patchkit.remote.package import manifest
from patchkit.remote.package.install import Install

FORMAT = 1
HISTORY = 10


class Content(TypedDict):
    sha256: str
    executable: bool


class DeployedFile(TypedDict):
    """None is the absence of a file. `rights` are the original's mode, user and group."""

    new: Content | None
    original: Content | None
    rights: list[int] | None


class Deployment(TypedDict):
    """`files` is the whole difference from the original, not from the deployment before."""

    version: str
    tree: str
    series: list[str]
    enabled_by: dict[str, str]
    when: str
    by: str
    files: dict[str, DeployedFile]
    # The hashes of RECORD as the installer wrote it, and as this deployment left it.
    original_record: str | None
    record: str | None


class History(NamedTuple):
    """`trimmed`: older deployments were forgotten. `switched`: when the files last changed."""

    deployments: list[Deployment]
    trimmed: bool = False
    switched: float = 0

    def with_added(self, deployment: Deployment) -> History:
        deployments = [*self.deployments, deployment]
        return History(deployments[-HISTORY:], self.trimmed or len(deployments) > HISTORY)

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **self._asdict()}, indent=1).encode()


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def hash_of(content: Content | None) -> str | None:
    return content["sha256"] if content else None


def read_document(path: Path) -> dict[str, Any] | None:
    data = manifest.read(path)
    if data is None:
        return None
    try:
        document = json.loads(data)
        found = document.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckFailed(
            f"{path} is damaged",
            "reinstall SGLang with pip, remove the folder that holds that file, and push again.",
        ) from None
    if found != FORMAT:
        raise Refused(f"{path} has format {found}, from another patchkit", "upgrade patchkit.")
    return document


def read_history(state: Path) -> History:
    return History(**(read_document(state / "state.json") or {"deployments": []}))


class Store:
    def __init__(self, install: Install) -> None:
        self.folder = install.state
        self.history_file = self.folder / "state.json"
        self.work = self.folder / "work"
        # Exists until the service is seen to come up after a restart.
        self.unchecked = self.folder / "unchecked"
        self._objects = self.folder / "objects"

    def get(self, digest: str) -> bytes | None:
        data = manifest.read(self._objects / digest)
        return data if data is not None and manifest.sha256(data) == digest else None

    def put(self, contents: Iterable[bytes]) -> None:
        """A content that a power cut leaves short fails its hash, and is put again."""
        by_hash = {manifest.sha256(data): data for data in contents}
        for digest, data in by_hash.items():
            if self.get(digest) is None:
                disk.write(self._objects / digest, data, sync=False)
        disk.sync_files(self._objects / digest for digest in by_hash)
        disk.sync_folder(self._objects)

    def mark_unchecked(self) -> None:
        with suppress(OSError):
            disk.write(self.unchecked, b"")

    def open_work(self) -> None:
        disk.make_folders(self.work)
        if not (self.folder / ".gitignore").exists():  # An editable install lies in a checkout.
            disk.write(self.folder / ".gitignore", b"*\n")

    def keep(self, files: Mapping[str, Path]) -> Path:
        """Copy hand edits to a folder that nothing ever cleans."""
        stamp = now().replace(":", "")
        kept = self.folder / "kept"
        folder = kept / f"{stamp}-{len(list(kept.glob(f'{stamp}-*'))) + 1}"
        for path, source in files.items():
            disk.write(folder / path, source.read_bytes(), disk.Rights.of(source))
        return folder

    def tidy(self) -> None:
        """Drop the contents that no deployment names, and then the work folder."""
        named: set[str | None] = set()
        for deployment in read_history(self.folder).deployments:
            named.add(deployment["original_record"])
            for file in deployment["files"].values():
                named.update((hash_of(file["new"]), hash_of(file["original"])))
        for path in list(self._objects.glob("*")):
            if path.name not in named:
                disk.remove(path)
        disk.prune(self._objects, self.folder)
        disk.forget_partial(self.history_file)
        if not self.history_file.exists():
            disk.remove(self.folder / ".gitignore")
        disk.remove_tree(self.work)
