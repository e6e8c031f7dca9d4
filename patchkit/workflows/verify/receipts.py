"""Receipts: what has been shown for one exact tree, and which launches of it have failed."""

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
_DAMAGED = (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError)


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


@dataclass(frozen=True)
class FailedLaunch:
    when: str
    rung: str
    device: str | None  # None if the launch ended before it said.
    host: str | None = None
    ranks: int = 1
    model: str | None = None
    with_flags: bool = False

    def __str__(self) -> str:
        device = {"cuda": " on a GPU", "cpu": " on a CPU"}.get(self.device or "", "")
        host = f" {'of' if device else 'on'} {self.host}" if self.host else ""
        ranks = f" with {self.ranks} ranks" if self.ranks > 1 else ""
        model = f" with the model {self.model}" if self.model else ""
        flags = " with extra server flags" if self.with_flags else ""
        launch = f"a launch{device}{host}{ranks}{model}{flags}"
        return f"{launch} failed at the {self.rung} rung ({self.when})"

    def is_outweighed_by(self, passed: Receipt) -> bool:
        """Only a launch that is as strong in every respect can show that the fault is gone."""
        same_place = self.device is None and passed.host == self.host
        return (
            passed.launched
            and (passed.device == "cuda" or self.device == "cpu" or same_place)
            and passed.ranks >= self.ranks
            and _is_real(passed.model) >= _is_real(self.model)
            and bool(passed.flags) >= self.with_flags
        )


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
    """Store a pass, unless an earlier one showed more. Returns the one that stands."""
    failures = failed_launches(workspace, receipt.tree_id)
    if (standing := [one for one in failures if not one.is_outweighed_by(receipt)]) != failures:
        keep_failures(workspace, receipt.tree_id, standing)
    earlier = find(workspace, receipt.tree_id, stack)
    if earlier and set(earlier.smoked) >= set(receipt.smoked) and _reach(earlier) > _reach(receipt):
        return earlier
    _write(_file(workspace, receipt.tree_id), asdict(receipt))
    return receipt


def void(workspace: Workspace, tree_id: str) -> None:
    _file(workspace, tree_id).unlink(missing_ok=True)


def failed_launches(workspace: Workspace, tree_id: str) -> list[FailedLaunch]:
    """Those that no later pass has outweighed."""
    try:
        stored = json.loads(_file(workspace, f"{tree_id}.failed").read_bytes())
        return [FailedLaunch(**fields) for fields in stored["launches"]]
    except FileNotFoundError:
        return []
    except _DAMAGED:  # The file is there, so some launch did fail.
        return [FailedLaunch("at an unknown time", "start", None)]


def keep_failures(workspace: Workspace, tree_id: str, failures: Sequence[FailedLaunch]) -> None:
    path = _file(workspace, f"{tree_id}.failed")
    if failures:
        _write(path, {"launches": [asdict(failure) for failure in failures]})
    else:
        path.unlink(missing_ok=True)


def _read(workspace: Workspace, tree_id: str) -> Receipt | None:
    """A receipt that is damaged, of another format or for another tree counts as none."""
    with suppress(*_DAMAGED):
        fields = json.loads(_file(workspace, tree_id).read_bytes())
        if fields.pop("format") == FORMAT and fields["tree_id"] == tree_id:
            lists = {key: tuple(fields[key]) for key in ("rungs", "smoked")}
            return Receipt(**fields | lists | {"flags": tuple(fields.get("flags", ()))})
    return None


def _write(path: Path, fields: dict[str, object]) -> None:
    write_atomically(path, (json.dumps({"format": FORMAT, **fields}, indent=2) + "\n").encode())


def _is_real(model: str | None) -> bool:
    return model is not None and not model.startswith("toy:")


def _reach(receipt: Receipt) -> tuple[bool, bool]:
    return receipt.launched, receipt.device == "cuda"


def _file(workspace: Workspace, name: str) -> Path:
    return workspace.state / "receipts" / f"{name}.json"
