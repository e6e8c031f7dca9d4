"""Failed launches. One blocks `push` of its tree until a launch at least as demanding passes."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from patchkit.files import write_atomically
from patchkit.remote.sglang.launch_command.command import Command
from patchkit.workflows.verify.receipts import Receipt
from patchkit.workspace import Workspace

FORMAT = 1


@dataclass(frozen=True)
class FailedLaunch:
    when: str
    rung: str
    device: str | None  # None if the launch ended before it said.
    host: str | None = None
    ranks: int = 1
    model: str | None = None
    flags: tuple[str, ...] = ()  # With secrets masked.

    def __str__(self) -> str:
        device = {"cuda": " on a GPU", "cpu": " on a CPU"}.get(self.device or "", "")
        host = f" {'of' if device else 'on'} {self.host}" if self.host else ""
        ranks = f" with {self.ranks} ranks" if self.ranks > 1 else ""
        model = f" with the model {self.model}" if self.model else ""
        flags = f" with the flags {shlex.join(self.flags)}" if self.flags else ""
        launch = f"a launch{device}{host}{ranks}{model}{flags}"
        return f"{launch} failed at the {self.rung} rung ({self.when})"

    def is_outweighed_by(self, passed: Receipt) -> bool:
        """Whether `passed` was at least as demanding in every way, and so clears this failure."""
        same_place = self.device is None and passed.host == self.host
        return (
            passed.launched
            and (self.rung != "smoke" or "smoke" in passed.rungs)
            and (passed.device == "cuda" or self.device == "cpu" or same_place)
            and passed.ranks >= self.ranks
            and _is_real(passed.model) >= _is_real(self.model)
            and self._flags_are_matched_by(passed.flags)
        )

    def _flags_are_matched_by(self, flags: Sequence[str]) -> bool:
        """Wrong answers need the same flags again. A failed start may be due to a flag itself."""
        if self.rung == "smoke":
            return Command(tuple(flags)).has(self.flags)
        return bool(flags) >= bool(self.flags)


class FailureLog:
    """The failed launches of one tree.

    The tree is named by its content, so a failure with unsaved edits still counts once they are
    saved.
    """

    def __init__(self, workspace: Workspace, tree_hash: str) -> None:
        self._path = workspace.state / "receipts" / f"{tree_hash.partition(':')[2]}.failed.json"

    def read(self) -> list[FailedLaunch]:
        try:
            stored = json.loads(self._path.read_bytes())
            launches = (one | {"flags": tuple(one["flags"])} for one in stored["launches"])
            return [FailedLaunch(**fields) for fields in launches]
        except FileNotFoundError:
            return []
        except (ValueError, TypeError, KeyError):  # The file is there, so some launch did fail.
            return [FailedLaunch("at an unknown time", "start", None)]

    def write(self, failures: list[FailedLaunch]) -> None:
        if failures:
            stored = {"format": FORMAT, "launches": list(map(asdict, failures))}
            write_atomically(self._path, json.dumps(stored, indent=2).encode())
        else:
            self._path.unlink(missing_ok=True)

    def note_pass(self, passed: Receipt) -> list[FailedLaunch]:
        """Forget the failures that `passed` clears, and return the others."""
        failures = self.read()
        if (standing := [one for one in failures if not one.is_outweighed_by(passed)]) != failures:
            self.write(standing)
        return standing


def _is_real(model: str | None) -> bool:
    return model is not None and not model.startswith("toy:")
