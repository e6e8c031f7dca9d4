"""bisect: find the first step with which a command fails."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL, SIGTERM

from patchkit import progress
from patchkit.errors import BadInput, CheckFailed
from patchkit.series import StepResult
from patchkit.snapshot import Snapshot
from patchkit.trials import LOG, TrialNotes
from patchkit.workflows.apply import compute, store
from patchkit.workflows.tree_state import require_current
from patchkit.workspace import Workspace

CANNOT_TELL = 125  # As in `git bisect run`.
# A shell could not run the command, ssh could not connect, or someone ended it.
_NEVER_FINISHED = (126, 127, 255, -SIGKILL, -SIGTERM, 128 + SIGKILL, 128 + SIGTERM)
_SAID = {"passed": "passed", "failed": "failed too", "skipped": "could not be judged"}


@dataclass(frozen=True)
class Trial:
    steps: int
    """How many steps the stack had."""
    last: str | None
    outcome: str
    """"passed", "failed" or "skipped"."""
    reason: str | None = None
    """Why it was skipped."""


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
    tried_on: list[str]
    """The hosts on which the command left a scratch deployment of some trial."""


@dataclass
class _Run:
    status: int
    notes: TrialNotes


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
    runs: list[_Run] = []

    def outcome(count: int) -> str:
        if trials:  # The first trial is of the tree as it stands.
            later = [(r.series.name, r.step.name) for r in results[places[count] :]]
            shorter = compute(snapshot, state.stack, leave_out=[*left_out, *later], done=results)
            store(snapshot, state.stack, shorter)
        last = _name(results[places[count - 1]]) if count else None
        run = _run(command, snapshot, last, runs)
        reason = _why_undecided(run, runs[0])
        verdict = "skipped" if reason else "failed" if run.status else "passed"
        trials.append(Trial(count, last, verdict, reason))
        on_trial(trials[-1])
        return trials[-1].outcome

    try:
        with snapshot.borrowed():
            good, bad = _search(len(places), outcome)
    finally:
        hosts = sorted({host for run in runs for host in run.notes.hosts})
        for host in hosts:
            progress.warn(
                f"{host} is left on the scratch deployment of a trial; "
                f"`patchkit try {host} --undo` brings back what was pushed there"
            )
    steps = (results[place] for place in places[good:bad])
    suspects = [Suspect(r.series.name, r.step.name, r.step.why.strip()) for r in steps]
    return Bisected(suspects, trials, state.partial, hosts)


def _search(total: int, outcome: Callable[[int], str]) -> tuple[int, int]:
    """The most steps with which the command passed, and the fewest with which it failed."""
    if (whole := outcome(total)) != "failed":
        raise CheckFailed(
            f"with every step applied the command {_SAID[whole]}, so no step is to blame",
            "give a command that fails on this tree, with a status other than 125.",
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
            f"with no step applied the command {_SAID[pristine]}, so no step can be blamed",
            "give a command that passes on stock SGLang.",
        )
    return good, bad


def _run(command: Sequence[str], snapshot: Snapshot, last: str | None, runs: list[_Run]) -> _Run:
    """Run the command with its output on stderr, so that stdout holds only the result.

    The run joins `runs` even if it is interrupted, since it may have changed a host.
    """
    runs.append(run := _Run(CANNOT_TELL, TrialNotes()))
    with tempfile.NamedTemporaryFile(prefix="patchkit-") as log:
        own = {"PATCHKIT_TREE": str(snapshot.root), "PATCHKIT_STEP": last or "", LOG: log.name}
        try:
            run.status = subprocess.run(command, env=os.environ | own, stdout=2).returncode
        except OSError as error:
            raise BadInput(
                f"cannot run {command[0]}: {error.strerror}",
                "for a shell command, write `patchkit bisect -- sh -c 'COMMAND'`.",
            ) from error
        finally:
            run.notes = TrialNotes.read(Path(log.name))
    return run


def _why_undecided(run: _Run, whole: _Run) -> str | None:
    """A shorter stack is bad only if it fails as the whole stack does.

    It may fail in another way just because it is short: its series' checks want the later steps.
    """
    if run.notes.obstacles:
        return min(run.notes.obstacles)
    if run.status == CANNOT_TELL or (run.status in _NEVER_FINISHED and run.status != whole.status):
        return f"exit status {run.status}"
    if run.status and run.notes.causes() and run.notes.causes().isdisjoint(whole.notes.causes()):
        return "it fails in another way than the whole stack"
    return None


def _name(result: StepResult) -> str:
    return f"{result.series.name}:{result.step.name}"
