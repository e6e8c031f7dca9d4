"""Receipts: the record, kept in the workspace, of the checks that one exact tree has passed."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from patchkit import migrations
from patchkit.files import write_atomically
from patchkit.series import Series
from patchkit.series.hashing import hash_file, test_files, tests_hash
from patchkit.workspace import Workspace

FORMAT = 1
CPU_DOES_NOT_SHOW = "a GPU's rounding, CUDA graphs, FlashInfer and FlashAttention, or speed"


@dataclass(kw_only=True)
class Launched:
    """Where a tree was launched, and with what."""

    device: str | None = None  # "cpu" or "cuda"; None without a launch.
    device_name: str | None = None
    host: str | None = None
    card: str | None = None  # The GPU's model.
    ranks: int = 1  # How many tensor-parallel processes served the model.
    model: str | None = None  # None is the smoke test's own, generated model.
    draft: str | None = None
    flags: tuple[str, ...] = ()  # The user's own server flags, with secrets masked.


@dataclass
class Receipt(Launched):
    tree_id: str
    when: str  # UTC, ISO 8601.
    rungs: tuple[str, ...]  # Those that passed.
    smoked: tuple[str, ...] = ()  # The series whose smoke tests passed.
    tests_hash: str | None = None  # Of the checks and smoke tests that ran.
    imported: dict[str, str] = field(default_factory=dict)
    """The hash of each other file that the checks imported, such as a codemod."""

    @property
    def launched(self) -> bool:
        return "start" in self.rungs


def find(workspace: Workspace, tree_id: str, stack: Sequence[Series] = ()) -> Receipt | None:
    """The tree's receipt, if it was earned with the checks and smoke tests that `stack` has now.

    One that is damaged, of another format or for another tree counts as none.
    """
    path, tests = _file(workspace, tree_id), tests_hash(stack)
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        files = (file for series in stack for file in test_files(series))
        fields = migrations.receipt(json.loads(path.read_bytes()), path, files, tests)
        fields |= {key: tuple(fields[key]) for key in ("rungs", "smoked", "flags")}
        if fields.pop("format") == FORMAT:
            found = Receipt(**fields)
            now = tree_id, tests, hashes_of(workspace, found.imported)
            return found if (found.tree_id, found.tests_hash, found.imported) == now else None
    return None


def hashes_of(workspace: Workspace, paths: Iterable[str | Path]) -> dict[str, str]:
    """Each file's hash, by its path from the workspace."""
    files = (workspace.root / path for path in paths)
    return {os.path.relpath(file, workspace.root): hash_file(file) for file in files}


def record(workspace: Workspace, receipt: Receipt, stack: Sequence[Series] = ()) -> Receipt:
    """Store a pass, unless an earlier one covered more. Return the receipt that is kept."""
    earlier = find(workspace, receipt.tree_id, stack)
    if earlier and set(earlier.smoked) >= set(receipt.smoked) and _reach(earlier) > _reach(receipt):
        return earlier
    text = json.dumps({"format": FORMAT, **asdict(receipt)}, indent=2) + "\n"
    write_atomically(_file(workspace, receipt.tree_id), text.encode())
    return receipt


def void(workspace: Workspace, tree_id: str) -> None:
    _file(workspace, tree_id).unlink(missing_ok=True)


def _reach(receipt: Receipt) -> tuple[bool, bool]:
    return receipt.launched, receipt.device == "cuda"


def _file(workspace: Workspace, tree_id: str) -> Path:
    return workspace.state / "receipts" / f"{tree_id}.json"
