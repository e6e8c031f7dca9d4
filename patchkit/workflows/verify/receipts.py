"""Receipts: the record, kept in the workspace, of the checks that one exact tree has passed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from patchkit.files import write_atomically
from patchkit.series import Series
from patchkit.series.hashing import test_files, tests_hash
from patchkit.workspace import Workspace

FORMAT = 1
CPU_DOES_NOT_SHOW = "bfloat16, CUDA graphs, the FlashInfer and FlashAttention backends, or speed"


@dataclass(frozen=True)
class Receipt:
    tree_id: str
    when: str  # UTC, ISO 8601.
    rungs: tuple[str, ...]  # Those that passed.
    smoked: tuple[str, ...] = ()  # The series whose smoke tests passed.
    device: str | None = None  # "cpu" or "cuda"; None without a launch.
    device_name: str | None = None
    host: str | None = None
    card: str | None = None  # The GPU's model.
    ranks: int = 1  # How many tensor-parallel processes served the model.
    model: str | None = None  # None is the smoke test's own, generated model.
    draft: str | None = None
    flags: tuple[str, ...] = ()  # The user's own server flags, with secrets masked.
    tests_hash: str | None = None  # Of the checks and smoke tests that ran.

    @property
    def launched(self) -> bool:
        return "start" in self.rungs


def find(workspace: Workspace, tree_id: str, stack: Sequence[Series] = ()) -> Receipt | None:
    """The tree's receipt, if it was earned with the checks and smoke tests that `stack` has now."""
    if (receipt := _read(workspace, tree_id)) is None:
        return None
    if receipt.tests_hash is None:  # The first release wrote no hash, so file times must decide.
        written = _file(workspace, tree_id).stat().st_mtime_ns
        tests = (path for series in stack for path in test_files(series))
        return receipt if all(path.stat().st_mtime_ns <= written for path in tests) else None
    return receipt if receipt.tests_hash == tests_hash(stack) else None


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


def _read(workspace: Workspace, tree_id: str) -> Receipt | None:
    """A receipt that is damaged, of another format or for another tree counts as none."""
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        fields = json.loads(_file(workspace, tree_id).read_bytes())
        if fields.pop("format") == FORMAT and fields["tree_id"] == tree_id:
            lists = {key: tuple(fields[key]) for key in ("rungs", "smoked")}
            return Receipt(**fields | lists | {"flags": tuple(fields.get("flags", ()))})
    return None


def _reach(receipt: Receipt) -> tuple[bool, bool]:
    return receipt.launched, receipt.device == "cuda"


def _file(workspace: Workspace, tree_id: str) -> Path:
    return workspace.state / "receipts" / f"{tree_id}.json"
