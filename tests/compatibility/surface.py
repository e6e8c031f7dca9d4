"""List what the importable patchkit offers to programs: commands, options, names and parameters."""

import dataclasses
import importlib
import inspect
import json

import click

from patchkit.cli.main import main

PUBLIC = ("codemods", "audit", "launch.smoke", "launch.server", "launch.sweep", "errors")


def surface():
    """Name -> parameters in order (empty for an option or an attribute)."""
    found = {}
    for name in main.list_commands(click.Context(main)):
        for option in main.get_command(click.Context(main), name).params:
            found |= {f"{name} {flag}": [] for flag in option.opts if flag.startswith("-")}
    for name in PUBLIC:
        module = importlib.import_module(f"patchkit.{name}")
        for member, value in vars(module).items():
            defined = getattr(value, "__module__", "").startswith(module.__name__)
            if member[0] != "_" and (defined):
                found |= _members(f"{name}.{member}", value)
    # A smoke test reaches this class as `launch.runtime`.
    runtime = _members(
        "launch.runtime", importlib.import_module("patchkit.remote.sglang.runtime").Runtime
    )
    return found | {
        name: runtime[name] for name in ("launch.runtime.device", "launch.runtime.server")
    }


def _members(name, value):
    found = {name: _parameters(value)}
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        for member in {*dir(value), *(field.name for field in fields)} - set(dir(Exception)):
            if member[0] != "_":
                found[f"{name}.{member}"] = _parameters(getattr(value, member, None))
    return found


def _parameters(value):
    try:
        return list(inspect.signature(value).parameters)
    except (TypeError, ValueError):
        return []


if __name__ == "__main__":
    print(json.dumps(surface()))
