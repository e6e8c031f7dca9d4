"""bisect: find the first step with which a command fails."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from patchkit.errors import BadInput, CheckFailed
from patchkit.series import StepResult
from patchkit.snapshot import Snapshot
from patchkit.workflows.apply import compute, store
from patchkit.workflows.tree_state import require_current
from patchkit.workspace import Workspace

CANNOT_TELL = 125  # As in `git bisect run`.


@dataclass(frozen=True)
class Trial:
    steps: int
    """How many steps the stack had."""
    last: str | None
    outcome: str
    """"passed", "failed" or "skipped"."""


@dataclass(frozen=True)
class Suspect:
    series: str
    step: str
    why: str


@dataclass(frozen=True)
class Bisected:
    suspects: list[Suspect]
    """The first step that fails. There are several only if the command skipped some stacks."""
    trials: list[Trial]
    partial: str | None


def bisect(
    workspace: Workspace,
    command: Sequence[str],
    on_trial: Callable[[Trial], object] = lambda trial: None,
) -> Bisected:
    """Binary-search the steps by running `command` on partial stacks, then restore the tree."""
    snapshot = Snapshot.open(workspace)
    state, left_out = require_current(snapshot), snapshot.record.left_out
    snapshot.require_saved()
    results = compute(snapshot, state.stack, leave_out=left_out).results
    places = [place for place, result in enumerate(results) if result.changes]
    if not places:
        raise BadInput("no step is applied, so there is nothing to bisect", "apply a series first.")
    trials: list[Trial] = []

    def outcome(count: int) -> str:
        if trials:  # The first trial is of the tree as it stands.
            later = [(r.series.name, r.step.name) for r in results[places[count] :]]
            shorter = compute(snapshot, state.stack, leave_out=[*left_out, *later], done=results)
            store(snapshot, state.stack, shorter)
        last = _name(results[places[count - 1]]) if count else None
        trials.append(Trial(count, last, _run(command, snapshot, last)))
        on_trial(trials[-1])
        return trials[-1].outcome

    with snapshot.borrowed():
        good, bad = _search(len(places), outcome)
    steps = (results[place] for place in places[good:bad])
    suspects = [Suspect(r.series.name, r.step.name, r.step.why.strip()) for r in steps]
    return Bisected(suspects, trials, state.partial)


def _search(total: int, outcome: Callable[[int], str]) -> tuple[int, int]:
    """The most steps with which the command passed, and the fewest with which it failed."""
    if (whole := outcome(total)) != "failed":
        raise CheckFailed(
            f"with every step applied the command {whole}, so no step is to blame",
            "give a command that exits with a status other than 0 and 125 on this tree.",
        )
    good, bad, skipped = 0, total, set[int]()
    while untried := [count for count in range(good + 1, bad) if count not in skipped]:
        count = min(untried, key=lambda count: abs(2 * count - good - bad))
        match outcome(count):
            case "passed":
                good = count
            case "failed":
                bad = count
            case _:
                skipped.add(count)
    if good == 0 and (pristine := outcome(0)) != "passed":
        raise CheckFailed(
            f"with no step applied the command {pristine} too, so no step can be blamed",
            "give a command that passes on stock SGLang.",
        )
    return good, bad


def _run(command: Sequence[str], snapshot: Snapshot, last: str | None) -> str:
    """Run the command with its output on stderr, so that stdout holds only the result."""
    variables = {"PATCHKIT_TREE": str(snapshot.root), "PATCHKIT_STEP": last or ""}
    try:
        status = subprocess.run(command, env=os.environ | variables, stdout=2).returncode
    except OSError as error:
        raise BadInput(
            f"cannot run {command[0]}: {error.strerror}",
            "for a shell command, write `patchkit bisect -- sh -c 'COMMAND'`.",
        ) from error
    return {0: "passed", CANNOT_TELL: "skipped"}.get(status, "failed")


def _name(result: StepResult) -> str:
    return f"{result.series.name}:{result.step.name}"
