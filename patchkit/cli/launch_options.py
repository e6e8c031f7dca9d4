"""The options that `verify`, `bench` and `serve` share."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from patchkit.cli.common import complete_hosts
from patchkit.errors import BadInput

if TYPE_CHECKING:
    from patchkit.workflows.verify.options import LaunchOptions

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = (
    click.option(
        "--on",
        metavar="HOST",
        shell_complete=complete_hosts,
        help="Launch a staged copy with this host's environment and GPUs.",
    ),
    click.option(
        "--gpu", metavar="ID,ID", help="The GPUs to use. Default: those with the most free memory."
    ),
    click.option("--python", metavar="PATH", help="Launch here with this venv or Python."),
    click.option(
        "--model", metavar="PATH", help="The target model. Default: the series' toy model."
    ),
    click.option("--draft", metavar="PATH", help="The target's drafter."),
    click.option(
        "--like-service", is_flag=True, help="Take the models and flags from the service of --on."
    ),
    click.argument("flags", nargs=-1, metavar="[-- SERVER_FLAGS...]"),
)


def launch_options(command: Function) -> Function:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_launch_options(chosen: dict[str, Any]) -> LaunchOptions:
    """Leaves in `chosen` only the command's other options that were given."""
    from patchkit.workflows.verify.options import LaunchOptions

    for name, value in list(chosen.items()):
        if value == "":
            raise BadInput(f"--{name} is empty", "give it a value, or leave it out.")
        if value is None:
            del chosen[name]
    if "python" in chosen:
        chosen["python"] = Path(os.path.expanduser(chosen["python"]))
    names = [field.name for field in fields(LaunchOptions)]
    return LaunchOptions(**{name: chosen.pop(name) for name in names if name in chosen})
