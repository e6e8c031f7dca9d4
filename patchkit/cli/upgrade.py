"""upgrade."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from patchkit.cli.common import count, echo_table, emit_json, example, json_option, pass_workspace
from patchkit.errors import DoesNotFit
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.workflows.upgrade.workflow import Upgraded


@click.command(
    epilog=example(
        "patchkit upgrade --to pypi:1.0.1",
        "patchkit upgrade --continue",
        "patchkit upgrade --continue --with vendor/0007-rebased.patch",
    )
)
@click.option("--to", "source", metavar="SOURCE", help="A host, pypi:VERSION, a wheel or a folder.")
@click.option("--as-is", is_flag=True, help="Take a host's files as they are, as `pull` can.")
@click.option("--continue", "resume", is_flag=True, help="Go on, once the conflicts are resolved.")
@click.option(
    "--with",
    "patch",
    metavar="PATCH",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="With --continue: take this rebased patch for the step that has the conflict.",
)
@click.option("--abort", is_flag=True, help="Put the snapshot and the series back as they were.")
@json_option
@pass_workspace
def upgrade(
    workspace: Workspace,
    source: str | None,
    as_is: bool,
    resume: bool,
    patch: str | None,
    abort: bool,
    as_json: bool,
) -> None:
    """Carry the applied series to another release.

    A step that no longer fits is merged three ways, and the result is stored as a variant, so
    the old release still works. A conflict stops the upgrade with markers in snapshot/tree.
    """
    from patchkit.workflows.upgrade import workflow

    if (source is not None) + resume + abort != 1 or (as_is and source is None):
        raise click.UsageError("give one of --to SOURCE [--as-is], --continue and --abort.")
    if patch is not None and not (resume and patch):
        raise click.UsageError("--with takes a patch file, and goes with --continue.")
    if abort:
        version = workflow.abort(workspace)
        return (
            emit_json({"version": version}) if as_json else click.echo(f"back at sglang {version}")
        )
    if source is None:
        result = workflow.resume(workspace, patch)
    else:
        result = workflow.start(workspace, source, as_is=as_is)
    if as_json:
        emit_json(result)
    else:
        _show(result)
    if result.conflicts:
        step = result.steps[-1]
        places = "".join(f"\n  {c.path}:{c.line}: {c.cause}" for c in result.conflicts)
        raise DoesNotFit(
            f'step "{step.step}" of {step.series} has {count(len(result.conflicts), "conflict")} '
            f"with sglang {result.version}{places}",
            "resolve the conflict markers in snapshot/tree/sglang, then run "
            "`patchkit upgrade --continue`; or add `--with PATCH` if you have the step rebased. "
            "`--abort` puts everything back.",
        )
    return None


def _show(result: Upgraded) -> None:
    echo_table(
        [
            [
                f"{step.series}: {step.step}",
                step.outcome,
                f"variant {step.variant}" * bool(step.variant),
            ]
            for step in result.steps
        ]
    )
    for move in dict.fromkeys(move for step in result.steps for move in step.moves):
        click.echo(f"followed: {move}")
    if result.upstream:
        click.echo(f"\nupstream changed {count(len(result.upstream), 'function')} that the series")
        rows = []
        for change in result.upstream:
            size = f"+{change.added} -{change.removed}" if change.now else ""
            now = f"now {change.now}" if change.now else f"gone from {change.path}"
            rows.append([f"  {change.relation}", change.function, size, now])
        echo_table(rows)
        click.echo(f"the changes are in {result.upstream_diff}\n")
    if not result.conflicts:
        click.echo(f"upgraded from sglang {result.old_version} to {result.version}")
        click.echo("next: patchkit verify --launch")
