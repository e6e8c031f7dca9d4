"""Runs a job on this machine or on a host, and relays what it reports."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import Any

from patchkit import errors, progress
from patchkit.environments.selection import runtime_for
from patchkit.files import Files, FolderFiles, Overlay
from patchkit.launch.runtime import Runtime
from patchkit.launch.server import LaunchFailed
from patchkit.remote import processes, shipping
from patchkit.remote.jobs.runner import MARK
from patchkit.snapshot import Snapshot
from patchkit.workspace import Workspace

PATCHKIT = Path(__file__).parents[1]
_RUNNER = ["-m", "patchkit.remote.jobs.runner"]
_ERRORS = (errors.CheckFailed, errors.BadInput, errors.Refused, errors.Unreachable)
_GRACE = 10


@dataclass(frozen=True)
class Order:
    """A job's script, and what it is given."""

    script: Path
    request: Any
    folders: Mapping[str, Path] = field(default_factory=dict)
    on_event: Callable[[Any], object] | None = None
    timeout: float = 3600


def run_job(
    workspace: Workspace,
    script: Path,
    request: Any,
    folders: Mapping[str, Path] | None = None,
    *,
    on: str | None = None,
    gpu: str | None = None,
    python: Path | None = None,
    installed: bool = False,
    needs_room: bool = True,
    on_event: Callable[[Any], object] | None = None,
    timeout: float = 3600,
) -> Any:
    """Run a job on the snapshot's tree as it is on disk, or on a host's `installed` SGLang.

    A job that loads no model needs no room on the GPU.
    """
    order = Order(script, request, folders or {}, on_event, timeout)
    if on and installed:
        return run_on_host(order, workspace, on, gpu=gpu, needs_room=needs_room)
    snapshot = Snapshot.open(workspace)
    if on:
        head = snapshot.head()
        tree = Overlay(head.base, head.changes | snapshot.edits())
        return run_on_host(order, workspace, on, tree, snapshot.lock.version, gpu, needs_room)
    return run_here(order, runtime_of_snapshot(snapshot, python, gpu, needs_room))


def runtime_of_snapshot(
    snapshot: Snapshot, python: Path | None, gpu: str | None, needs_room: bool = True
) -> Runtime:
    metadata = BytesHeaderParser().parsebytes(snapshot.metadata.get("METADATA", b""))
    return runtime_for(
        snapshot.root,
        version=snapshot.lock.version,
        requires_python=metadata.get("Requires-Python", ""),
        python=python,
        gpu=gpu,
        needs_room=needs_room,
    )


def run_here(order: Order, runtime: Runtime) -> Any:
    relay = _Relay(order)
    folders = {name: str(folder.absolute()) for name, folder in order.folders.items()}
    with tempfile.TemporaryDirectory(prefix="patchkit-", ignore_cleanup_errors=True) as scratch:
        file = Path(scratch, "order.json")
        file.write_bytes(_encode(order, str(order.script), folders, runtime=runtime.to_json()))
        environ = runtime.plain_environ() | {"TMPDIR": scratch, "PYTHONSAFEPATH": "1"}
        with processes.supervised(
            [str(runtime.python), *_RUNNER, str(file)],
            grace=_GRACE,
            env=environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            timer = threading.Timer(order.timeout, processes.stop, [process, _GRACE])
            timer.daemon = True
            timer.start()
            try:
                for line in process.stdout or ():
                    relay.take(line)
                    if relay.outcome:  # A stray child of the job's may hold the pipe open.
                        break
            finally:
                timer.cancel()
    return relay.result()


def run_on_host(
    order: Order,
    workspace: Workspace,
    host: str,
    tree: Files | None = None,
    version: str | None = None,
    gpu: str | None = None,
    needs_room: bool = True,
) -> Any:
    """Everything goes to a temporary folder there, which the host's agent removes."""
    from patchkit.hosts.config import find_host
    from patchkit.hosts.staging import run_staged

    script = order.script.resolve().relative_to(PATCHKIT.resolve().parent)
    folders = {name: f"folders/{number}" for number, name in enumerate(order.folders)}
    files = shipping.all_files()
    for name, folder in order.folders.items():
        files |= _read(folder, folders[name])
    files["order.json"] = _encode(
        order,
        str(script),
        folders,
        tree=None if tree is None else "tree",
        gpu=gpu,
        needs_room=needs_room,
    )
    relay = _Relay(order)
    run_staged(
        find_host(workspace, host),
        tree=tree,
        files=files,
        argv=[*_RUNNER, "order.json"],
        on_line=relay.take,
        timeout=order.timeout,
        version=version,
    )
    return relay.result()


def _read(folder: Path, to: str, suffix: str = "") -> dict[str, bytes]:
    paths = (path for path in FolderFiles(folder).paths() if path.endswith(suffix))
    return {f"{to}/{path}": (folder / path).read_bytes() for path in paths}


def _encode(order: Order, script: str, folders: Mapping[str, str], **place: object) -> bytes:
    fields = {"script": script, "request": order.request, "folders": folders, "runtime": None}
    return json.dumps(fields | place, default=os.fspath).encode()


class _Relay:
    """Sorts a job's output into its reports and its log."""

    def __init__(self, order: Order) -> None:
        self._order, self._started = order, time.monotonic()
        self._log: deque[str] = deque(maxlen=400)
        self.outcome: dict[str, Any] = {}

    def take(self, line: str) -> None:
        try:
            kind, value = json.loads(line[len(MARK) :]) if line.startswith(MARK) else ("log", line)
        except (ValueError, TypeError):
            kind, value = "log", line
        if kind == "log":
            self._log.append(line.rstrip("\n"))
        elif kind == "note":
            progress.note(str(value))
        elif kind != "event":
            self.outcome[kind] = value
        elif self._order.on_event:
            self._order.on_event(value)

    def result(self) -> Any:
        if "error" in self.outcome:
            status, message, hint = self.outcome["error"]
            kind = next((kind for kind in _ERRORS if kind.exit_status == status), _ERRORS[0])
            raise kind(message, hint)
        if "result" in self.outcome:
            return self.outcome["result"]
        late = time.monotonic() - self._started >= self._order.timeout
        what = f"was stopped after {self._order.timeout:g} s" if late else "ended without a result"
        raise LaunchFailed(f"the launch {what}", "\n".join(self._log))
