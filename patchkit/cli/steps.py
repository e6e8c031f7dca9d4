"""blame and bisect."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from patchkit.cli.common import count, emit_json, example, json_option, pass_workspace
from patchkit.errors import CheckFailed
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.workflows.bisect import Trial


@click.command(epilog=example("patchkit blame srt/server_args.py:120"))
@click.argument("place", metavar="PATH:LINE")
@json_option
@pass_workspace
def blame(workspace: Workspace, place: str, as_json: bool) -> None:
    """Show which step wrote a line, and why."""
    from patchkit.snapshot import Snapshot
    from patchkit.workflows.blame import blame
    from patchkit.workflows.tree_state import warn_unless_current

    snapshot = Snapshot.open(workspace)
    warn_unless_current(snapshot)
    line = blame(snapshot, place)
    if as_json:
        emit_json(line)
        return
    click.echo(f"{line.path}:{line.line}: {line.text}\nwritten by {line.author}")
    for label, text in (("why", line.why), ("until", line.until)):
        if text:
            click.echo(f"{label}: {text}")


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=example("patchkit bisect -- patchkit verify", "patchkit bisect -- ./reproduce.sh"),
)
@click.argument("command", nargs=-1, required=True)
@json_option
@pass_workspace
def bisect(workspace: Workspace, command: tuple[str, ...], as_json: bool) -> None:
    """Find the first step with which COMMAND fails.

    COMMAND runs on partial stacks. It exits with 0 to pass, 125 if it cannot tell, and any other
    status to fail. A stack on which patchkit fails in another way than on the whole is skipped.
    The tree is restored afterwards.
    """
    from patchkit.workflows.bisect import bisect

    found = bisect(workspace, command, _show_trial)
    if as_json:
        emit_json(found)
    else:
        label = "a suspect" if found.suspects[1:] else "the first step that fails"
        for suspect in found.suspects:
            click.echo(f'{label}: step "{suspect.step}" of {suspect.series}\n  why: {suspect.why}')
        click.echo(f"{count(len(found.trials), 'run')}; the tree is restored")
    if found.suspects[1:]:
        raise CheckFailed(
            f"the fault is in one of {len(found.suspects)} steps",
            "the stacks between them could not be judged.",
        )


def _show_trial(trial: Trial) -> None:
    stack = f"{count(trial.steps, 'step')}, up to {trial.last}" if trial.last else "no step"
    reason = f" ({trial.reason})" if trial.reason else ""
    click.echo(f"bisect: {trial.outcome} with {stack}{reason}", err=True)
