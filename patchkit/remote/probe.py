"""A program: import modules of SGLang from a folder, and put a service's flags to its parser.

It reads its request from the file that its argument names, and prints one marked line for each
result, so that what it found before a crash is not lost.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import sys
import traceback
from contextlib import suppress
from typing import Any

MARK = "patchkit-probe "
FLAGS = "the flags"


def _report(subject: str, problem: Any, lacks: str | None = None) -> None:
    os.write(1, f"\n{MARK}{json.dumps([subject, problem, lacks])}\n".encode())


def _try_import(module: str) -> tuple[str | None, str | None]:
    """The problem, and the third-party package whose absence causes it."""
    try:
        importlib.import_module(module)
    except BaseException as error:
        lacks = None
        if isinstance(error, ModuleNotFoundError) and error.name:
            top = error.name.partition(".")[0]
            lacks = top if top != "sglang" and top not in sys.modules else None
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "/sglang/" in f.filename]
        place = [f" ({f.filename.rpartition('/sglang/')[2]}:{f.lineno})" for f in frames[-1:]]
        return f"{type(error).__name__}: {error}{''.join(place)}", lacks
    return None, None


def _rejected(flags: list[tuple[str, str | None]]) -> list[str] | None:
    """None if the parser cannot be built here."""
    parser = argparse.ArgumentParser()
    with suppress(Exception):  # Plugins may add flags.
        importlib.import_module("sglang.srt.plugins").load_plugins()
    try:
        importlib.import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    except Exception:
        return None
    # Flag by flag, not parse_args: systemd shows a command line without its quotes.
    actions = {name: action for action in parser._actions for name in action.option_strings}
    rejected = []
    for flag, value in flags:
        meant = (
            [actions[flag]]
            if flag in actions
            else [a for n, a in actions.items() if n.startswith(flag)]
        )
        if not meant:
            rejected.append(flag)
        elif value and "$" not in value and not any(_allows(action, value) for action in meant):
            rejected.append(f"{flag} {value}")
    return rejected


def _allows(action: argparse.Action, value: str) -> bool:
    try:
        typed = action.type(value) if callable(action.type) else value
    except Exception:
        typed = value
    return action.choices is None or typed in action.choices


def main(request_file: str) -> None:
    with open(request_file, encoding="utf-8") as stream:
        request = json.load(stream)
    sys.path[:] = [request["folder"], *filter(None, sys.path)]
    spec = importlib.util.find_spec("sglang")
    if not spec or not (spec.origin or "").startswith(request["folder"]):
        sys.exit("an import hook takes sglang from elsewhere")
    top = _try_import("sglang")
    for subject in request["subjects"]:
        if subject == FLAGS:
            _report(FLAGS, _rejected(request["flags"]))
        else:
            # Another try at a package that half imported would give some other error.
            _report(subject, *(top if top[0] else _try_import(subject)))
    os._exit(0)  # Do not wait for threads that an import started.


if __name__ == "__main__":
    main(sys.argv[1])
