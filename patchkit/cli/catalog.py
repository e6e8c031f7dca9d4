"""list and drop."""

import os

import click

from patchkit.cli.common import count, echo_table, emit_json, example, json_option, pass_workspace
from patchkit.workspace import Workspace


@click.command("list", epilog=example("patchkit list", "patchkit list -v"))
@click.option("--verbose", "-v", is_flag=True, help="Name each series' steps.")
@json_option
@pass_workspace
def list_(workspace: Workspace, verbose: bool, as_json: bool) -> None:
    """Show the series at hand, and which are applied."""
    from patchkit.workflows.listing import list_series

    listed = list_series(workspace)
    if as_json:
        emit_json(listed)
        return
    rows = []
    for series in listed:
        about = " ".join((series.error or series.description).split())
        about += f" Requires {', '.join(series.requires)}." if series.requires else ""
        size = "error" if series.error else count(len(series.steps), "step")
        rows.append([series.name, series.source, size, "applied" * series.applied, about.strip()])
        rows += [[f"  {step}", "", "", "", ""] for step in series.steps if verbose]
    echo_table(rows)


@click.command(epilog=example("patchkit drop watchdog", "patchkit drop myfixes:watchdog"))
@click.argument("step")
@json_option
@pass_workspace
def drop(workspace: Workspace, step: str, as_json: bool) -> None:
    """Remove a step from its series and from the tree.

    Name it as SERIES:STEP if its series is not applied, or two series have such a step.
    """
    from patchkit.workflows.drop import drop

    dropped = drop(workspace, step)
    if as_json:
        emit_json(dropped)
        return
    kept = os.path.relpath(dropped.kept)
    click.echo(f'dropped step "{dropped.step}" of {dropped.series}; a copy is in {kept}')
    for path in dropped.unused:
        click.echo(f"no step uses {os.path.relpath(path)} now")
