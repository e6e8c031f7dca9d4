"""Runs a job in SGLang's Python, here or on a host: `python -m patchkit.remote.jobs.runner ORDER`.

A job is a script with `main(job) -> JSON`. Its reports are marked lines on stdout.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchkit.errors import BadInput, PatchkitError
from patchkit.launch.runtime import Runtime
from patchkit.remote.jobs.devices import runtime_of
from patchkit.remote.loading import load_by_location
from patchkit.remote.processes import unwinding_on_signals

MARK = "@patchkit "


@dataclass(frozen=True)
class Job:
    runtime: Runtime
    request: Any
    folders: dict[str, Path]

    def note(self, text: str) -> None:
        """Progress, for a terminal."""
        report("note", text)

    def emit(self, event: object) -> None:
        """Hand JSON to the caller's `on_event` at once."""
        report("event", event)


def report(kind: str, value: object) -> None:
    # The first newline ends whatever a progress bar has left unfinished.
    print(f"\n{MARK}{json.dumps([kind, value])}", file=sys.__stdout__, flush=True)


def _host_runtime(order: dict[str, Any]) -> Runtime:
    """This Python, on the staged tree or else on the installed package."""
    tree = Path(order["tree"] or _installed()).absolute()
    kept = Path.home() / ".cache" / "patchkit"  # Used if it is there; a host gets no new folder.
    folder = (kept if os.access(kept, os.W_OK) else Path.cwd()) / "launch"
    return runtime_of(Path(sys.executable), tree, folder, order["gpu"], order["needs_room"])


def _installed() -> Path:
    spec = importlib.util.find_spec("sglang")
    if not spec or not spec.origin:
        raise BadInput(f"{sys.executable} has no sglang", "name the host's environment.")
    return Path(spec.origin).parent.parent


def _end_with_stdin() -> None:
    """Whoever started the job holds stdin open for as long as it wants an answer."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    order = json.loads(Path(sys.argv[1]).read_bytes())
    threading.Thread(target=_end_with_stdin, daemon=True).start()
    try:
        runtime = Runtime.from_json(order["runtime"]) if order["runtime"] else _host_runtime(order)
        os.environ.update(runtime.plain_environ())
        folders = {name: Path(path).absolute() for name, path in order["folders"].items()}
        script = load_by_location("patchkit_job", Path(order["script"]).absolute())
        report("result", script.main(Job(runtime, order["request"], folders)))
    except PatchkitError as error:
        report("error", [error.exit_status, error.message, error.hint])


if __name__ == "__main__":
    with unwinding_on_signals():
        main()
