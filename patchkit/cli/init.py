"""init."""

import click

from patchkit.cli.common import emit_json, example, json_option, pass_workspace
from patchkit.remote.redact import printable
from patchkit.workspace import Workspace


@click.command(
    epilog=example("patchkit init ct200", "patchkit init root@gpu-box:/opt/venv --name ct200")
)
@click.argument("host")
@click.option("--name", metavar="NAME", help="What to call the host. Default: its destination.")
@json_option
@pass_workspace
def init(workspace: Workspace, host: str, name: str | None, as_json: bool) -> None:
    """Look at a host, and describe it in patchkit.toml."""
    from patchkit.workflows.init import init

    written = init(workspace, host, name)
    if as_json:
        emit_json(written)
        return
    click.echo(f"wrote {written.file}")
    for found in written.hosts:
        service = f"unit {found.service}" if found.service else "no unit"
        facts = filter(None, (found.python, service, found.health))
        click.echo(printable(f"  {found.name}: {', '.join(facts)}"))
    click.echo(printable(f"next: patchkit pull --from {written.hosts[0].name}"))
