"""Options and output that the commands share."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from patchkit.errors import PatchkitError
from patchkit.remote.redact import mask_known
from patchkit.workspace import Workspace

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def pass_workspace(command: Callable[..., None]) -> Callable[..., None]:
    """Add `-C DIR`, and pass the `Workspace` as the first argument."""

    @click.option(
        "-C",
        "folder",
        metavar="DIR",
        help="The workspace. Default: the one that holds the current folder, else a new one here.",
    )
    @functools.wraps(command)
    def with_workspace(folder: str | None, **options: Any) -> None:
        workspace = _locate(folder or click.get_current_context().obj)
        if workspace.snapshot.exists():  # Commands for hosts work without one, and without git.
            from patchkit.migrations import migrate

            migrate(workspace)
        command(workspace, **options)

    return with_workspace


def _locate(folder: str | None) -> Workspace:
    return Workspace.locate(Path(folder) if folder else None)


def emit_json(result: object, mask: Callable[[str], str] = mask_known) -> None:
    """Print `result`; dataclasses become objects and paths strings.

    Only its strings are masked, so that a secret which looks like a number or a key breaks nothing.
    """

    def plain(value: Any) -> object:
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value if isinstance(value, int | float | None) else mask(str(value))

    click.echo(json.dumps(plain(result), indent=2).encode())


def example(*lines: str) -> str:
    """An epilog that click does not rewrap."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def echo_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def complete_series(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from patchkit.series import available

    return _complete(ctx, typed, available)


def complete_hosts(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from patchkit.targets.config import host_names

    return _complete(ctx, typed, host_names)


def _complete(ctx: click.Context, typed: str, names: Callable[[Workspace], Any]) -> list[str]:
    try:
        workspace = _locate(ctx.params.get("folder") or ctx.find_root().params.get("folder"))
        return [name for name in names(workspace) if name.startswith(typed)]
    except PatchkitError:  # The command itself will report it.
        return []
