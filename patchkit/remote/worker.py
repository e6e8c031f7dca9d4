"""A child Python that answers typed requests: a job's process, or a probe's."""

import os
import select
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from patchkit.errors import PatchkitError
from patchkit.remote import agent, framing, processes
from patchkit.remote.logs import ProcessFailed
from patchkit.remote.protocol import Call, Caller
from patchkit.remote.session import Session

# Without "" on the path, a folder called `kernels` or `sglang` here cannot hide the real one.
_PROGRAM = f"""\
import sys
sys.path[:] = filter(None, sys.path)
from {agent.__name__} import serve_parent
serve_parent(int(sys.argv.pop()))
"""
_LOG_BYTES = 1 << 18


class WorkerEnded(ProcessFailed):
    """The child exited before it replied."""


class Worker(Caller):
    def __init__(
        self, line: socket.socket, log: IO[bytes], timeout: float, session: Session | None
    ) -> None:
        self._line, self._log, self._timeout, self._session = line, log, timeout, session
        self._deadline = 0.0

    def bad_reply(self, what: str) -> PatchkitError:
        return ProcessFailed(f"Python sent {what}", self._output())

    def _tell(self, kind: str, value: Any) -> None:
        if self._session:
            self._session.send(kind, value)

    def _send(self, request: Call) -> None:
        with suppress(ConnectionError):  # Waiting for the reply shows why it died.
            self._line.sendall(framing.encode(request))

    def _replies(self, name: str, reply_type: Any) -> Iterator[Any]:
        self._deadline = time.monotonic() + self._timeout
        return super()._replies(name, reply_type)

    def _receive(self) -> Any:
        return framing.decode(self._read)

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if self._session:
                self._session.require_connection()
            if time.monotonic() > self._deadline:
                raise ProcessFailed(f"Python gave no answer in {self._timeout:g} s", self._output())
            if select.select([self._line], [], [], 0.1)[0]:
                with suppress(ConnectionError):
                    if more := self._line.recv(size - len(data)):
                        data += more
                        continue
                raise WorkerEnded("Python exited", self._output())
        return bytes(data)

    def _output(self) -> str:
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_BYTES)
        return os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace")


@contextmanager
def worker(
    python: str | os.PathLike[str],
    env: Mapping[str, str],
    timeout: float,
    session: Session | None = None,
    **options: Any,
) -> Iterator[Worker]:
    """Start `python`, which `env` must let import patchkit. Each reply may take `timeout` seconds.

    Its notes, warnings and events go to `session`, and it is stopped if that one's connection
    drops. `options` are those of `processes.supervised`.
    """
    ours, theirs = socket.socketpair()
    command = [os.fspath(python), "-X", "faulthandler", "-c", _PROGRAM, str(theirs.fileno())]
    options["pass_fds"] = [theirs.fileno(), *options.get("pass_fds", ())]
    with (
        ours,
        theirs,
        tempfile.TemporaryFile("ab+") as log,
        processes.supervised(command, env=env, stdout=log, stderr=log, **options),
    ):
        theirs.close()
        yield Worker(ours, log, timeout, session)
