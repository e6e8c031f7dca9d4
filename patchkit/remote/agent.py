"""The agent's main loop: read a request, run the operation, send what it gives."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import GeneratorType
from typing import Any

from patchkit.errors import PatchkitError
from patchkit.remote import protocol
from patchkit.remote.errors import as_error, kind_of
from patchkit.remote.redact import redact
from patchkit.remote.session import Session


def serve() -> None:
    # From here on a stray print goes to stderr and cannot garble a message.
    output = os.dup(1)
    os.dup2(2, 1)
    # A handler, where SIG_IGN would be inherited by the service that we restart.
    signal.signal(signal.SIGHUP, lambda *_: None)
    gc.set_threshold(100_000)  # Listings are many small objects, with no cycles.
    writing, busy = threading.Lock(), threading.Event()

    def send(kind: str, value: Any) -> None:
        rest = memoryview(protocol.encode([kind, value]))
        # A transaction outlives its connection.
        with writing, suppress(OSError):
            while rest:
                rest = rest[os.write(output, rest) :]

    def beat() -> None:
        while busy.wait():
            time.sleep(session.heartbeat)
            if busy.is_set():
                send("alive", None)

    session = Session(send, line=0)
    threading.Thread(target=beat, daemon=True).start()
    while True:
        operation, arguments = protocol.decode(_read)
        if operation == "become":
            writing.acquire()
            os.dup2(output, 1)
            _become(**arguments)
        busy.set()
        _answer(session, operation, arguments)
        busy.clear()


def begin(session: Session, name: str, timeout: float) -> str:
    """The first operation of every command."""
    session.name = name
    session.heartbeat = min(timeout / 4, 2)
    with suppress(PatchkitError):  # An environment without SGLang can still be looked at.
        if session.install.has_leftovers():
            from patchkit.remote.deploy.recovery import recover_if_idle

            recover_if_idle(session)
    return sys.executable


def _become(python: str, code: str, nonce: str) -> None:
    """Hand the connection over to another Python."""
    os.execv(python, [python, "-B", "-c", code, nonce])


def _read(size: int) -> bytes:
    data = sys.stdin.buffer.read(size)
    if len(data) < size:
        os._exit(0)
    return data


def _answer(session: Session, operation: str, arguments: dict[str, Any]) -> None:
    module, function = operation.rsplit(".", 1)
    try:
        run = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        result = run(session, **arguments)
        if not isinstance(result, GeneratorType):
            # One message. Without a terminal, ssh holds a second back until the first is
            # acknowledged, which takes 40 ms.
            session.send("result", result)
            return
        for item in result:
            session.require_connection()
            session.send("item", item)
        session.send("done", None)
    except Exception as error:
        failure = as_error(error)
        session.send("error", [kind_of(failure), redact(failure.message), failure.hint or ""])
