"""The host's `.patchkit/`: its history of deployments, and the contents needed to go back."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from patchkit.errors import CheckFailed, Refused
from patchkit.remote.deploy import disk
from patchkit.remote.site import manifest
from patchkit.remote.site.install import Install

FORMAT = 1
# For files that hold flags or a scratch deployment. A patchkit that knows only format 1 refuses
# them, where it would otherwise take the files back and leave their flags.
FORMAT_WITH_FLAGS = 2
HISTORY = 10


class Content(TypedDict):
    sha256: str
    executable: bool


class DeployedFile(TypedDict):
    """None is the absence of a file. `rights` are the original's mode, user and group."""

    new: Content | None
    original: Content | None
    rights: list[int] | None


class OfferedStep(TypedDict):
    """`digest` is a hash of the lines that the step adds and removes."""

    series: str
    name: str
    digest: str
    paths: list[str]


class DeployedStep(OfferedStep):
    by: str
    when: str


class Deployment(TypedDict):
    """`files` is the whole difference from the original, not from the deployment before."""

    version: str
    # git's id of the tree, and a hash of it that is the same on every processor.
    tree: str
    tree_hash: str | None
    series: list[str]
    # None for a deployment from before steps were recorded.
    steps: list[DeployedStep] | None
    enabled_by: dict[str, str]
    # By `Service.key`.
    flags: dict[str, list[str]]
    # Made by `try`. Only the last deployment can be one.
    scratch: bool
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

    @property
    def last(self) -> Deployment | None:
        return self.deployments[-1] if self.deployments else None

    def without_scratch(self) -> History:
        return self._replace(deployments=[d for d in self.deployments if not d["scratch"]])

    def with_added(self, deployment: Deployment) -> History:
        deployments = [*self.deployments, deployment]
        kept = deployments if deployment["scratch"] else deployments[-HISTORY:]
        return History(kept, self.trimmed or len(kept) < len(deployments))

    def encode(self) -> bytes:
        is_plain = not any(d["flags"] or d["scratch"] for d in self.deployments)
        number = FORMAT if is_plain else FORMAT_WITH_FLAGS
        return json.dumps({"format": number, **self._asdict()}).encode()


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
    if found not in (FORMAT, FORMAT_WITH_FLAGS):
        raise Refused(f"{path} has format {found}, from another patchkit", "upgrade patchkit.")
    return document


def read_history(state: Path) -> History:
    document = read_document(state / "state.json") or {"deployments": []}
    for deployment in document["deployments"]:
        # The first release wrote none of these.
        absent: dict[str, Any] = {"tree_hash": None, "steps": None, "flags": {}, "scratch": False}
        deployment.update({**absent, **deployment})
    return History(**document)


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
        """Store contents by hash.

        One that a power cut truncated fails its hash and is rewritten.
        """
        by_hash = {manifest.sha256(data): data for data in contents}
        for digest, data in by_hash.items():
            if self.get(digest) is None:
                disk.write(self._objects / digest, data, sync=False)
        disk.sync_files(self._objects / digest for digest in by_hash)
        disk.sync_folder(self._objects)

    def mark_unchecked(self) -> None:
        with suppress(OSError):
            disk.write(self.unchecked, b"")

    def unchecked_since(self) -> float | None:
        try:
            return self.unchecked.stat().st_mtime
        except FileNotFoundError:
            return None

    def clear_unchecked(self) -> None:
        with suppress(OSError):
            disk.remove(self.unchecked)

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
            disk.write(folder / path, manifest.read(source) or b"", disk.Rights.of(source))
        return folder

    def tidy(self) -> None:
        """Delete the stored contents that no deployment needs, and then the work folder."""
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
