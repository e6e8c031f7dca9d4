"""push, rollback, adopt, bundle, and the status of hosts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from patchkit.cli.common import (
    complete_hosts,
    count,
    emit_json,
    example,
    json_option,
    pass_workspace,
)

if TYPE_CHECKING:
    from patchkit.workspace import Workspace

skip_launch_option = click.option(
    "--skip-launch", is_flag=True, help="Go on although the smoke test has not passed."
)


def fleet_options(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        json_option,
        click.option(
            "--parallel",
            type=click.IntRange(1, 256),
            default=4,
            metavar="N",
            help="Hosts at a time, after the first. Default: 4.",
        ),
        click.option("--no-restart", is_flag=True, help="Leave the service running as it is."),
        click.option("--force", is_flag=True, help="Replace hand edits, keeping a copy there."),
        click.option("--dry-run", is_flag=True, help="Check everything, and change nothing."),
        click.argument("hosts", nargs=-1, required=True, shell_complete=complete_hosts),
    ):
        command = decorate(command)
    return command


@click.command(epilog=example("patchkit push ct200", "patchkit push production --dry-run"))
@fleet_options
@skip_launch_option
@pass_workspace
def push(
    workspace: Workspace,
    hosts: tuple[str, ...],
    skip_launch: bool,
    no_restart: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Deploy the verified tree to hosts or groups."""
    from patchkit.cli.host_reports import print_results
    from patchkit.workflows.deploy.fleet import Options
    from patchkit.workflows.deploy.push import push

    chosen = Options(restart=not no_restart, **options)
    print_results(push(workspace, hosts, chosen, skip_launch=skip_launch), "push", as_json)


@click.command(epilog=example("patchkit rollback ct200", "patchkit rollback ct200 --original"))
@fleet_options
@click.option("--original", is_flag=True, help="Go back to the bytes that pip installed.")
@pass_workspace
def rollback(
    workspace: Workspace,
    hosts: tuple[str, ...],
    original: bool,
    no_restart: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Take hosts back one deployment."""
    from patchkit.cli.host_reports import print_results
    from patchkit.workflows.deploy.fleet import Options
    from patchkit.workflows.deploy.rollback import rollback

    chosen = Options(restart=not no_restart, **options)
    print_results(rollback(workspace, hosts, chosen, original=original), "rollback", as_json)


@click.command(epilog=example('patchkit adopt ct200 --series myfixes --why "Stops the OOM."'))
@click.argument("host", shell_complete=complete_hosts)
@click.option("--series", default="adopted", metavar="NAME", help="Default: adopted.")
@click.option("--step", metavar="NAME", help="A name for the new step.")
@click.option("--why", metavar="TEXT", help="Why the step exists.")
@click.option("--only", multiple=True, metavar="PATH", help="Just this file. May be repeated.")
@click.option("--dry-run", is_flag=True, help="List the edits, and save nothing.")
@json_option
@pass_workspace
def adopt(workspace: Workspace, host: str, as_json: bool, **options: Any) -> None:
    """Turn a host's hand edits into a step."""
    from patchkit.cli.host_reports import echo
    from patchkit.workflows.deploy.adopt import adopt

    adopted = adopt(workspace, host, **options)
    if as_json:
        emit_json(adopted)
    elif not adopted.paths:
        echo(f"{host} has no edit that the tree lacks")
    else:
        verb = "would adopt" if options["dry_run"] else "adopted"
        step = f'step "{adopted.step}" of ' if adopted.step else ""
        echo(f"{verb} {count(len(adopted.paths), 'file')} into {step}{adopted.series}")
        for path in adopted.paths:
            echo(f"  {path}{' (merged: the next push needs --force)' * (path in adopted.merged)}")


@click.command(epilog=example("patchkit bundle roles/patchkit"))
@click.argument("role", metavar="FOLDER", type=click.Path(file_okay=False))
@skip_launch_option
@pass_workspace
def bundle(workspace: Workspace, role: str, skip_launch: bool) -> None:
    """Write an Ansible role that deploys the verified tree."""
    from pathlib import Path

    from patchkit.workflows.deploy.bundle import write_role

    release = write_role(workspace, Path(role), skip_launch=skip_launch)
    what = f"{', '.join(release['series']) or 'no series'} on sglang {release['version']}"
    click.echo(f"wrote the role {role}: {what}, {count(len(release['files']), 'file')}")


def show_host_status(workspace: Workspace, specs: Sequence[str], as_json: bool) -> None:
    from patchkit.cli.host_reports import print_statuses
    from patchkit.workflows.deploy.host_status import host_status

    print_statuses(host_status(workspace, specs), as_json)
