"""A temporary folder, and programs run in it. Both go when the agent does, however it ends."""

from __future__ import annotations

import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from pathlib import Path

from patchkit.errors import CheckFailed
from patchkit.remote import supervisor
from patchkit.remote.session import Session, source_of

MAX_LINE = 16 << 20


class Scratch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.folder = Path(tempfile.mkdtemp(prefix="patchkit-")).resolve()
        # The janitor waits until the agent and every keeper have let go of this pipe.
        waiting, self._hold = os.pipe()
        self._janitor = subprocess.Popen(
            ["sh", "-c", 'read -r nothing; rm -rf -- "$1"', "janitor", self.folder],
            stdin=waiting,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(waiting)

    def close(self) -> None:
        os.close(self._hold)
        self._janitor.wait()

    def python(self, arguments: Sequence[str], timeout: float) -> Generator[str, None, int]:
        """Run the host's Python here. Yields its lines of output, and returns its exit status."""
        keeper = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            source_of(supervisor.__name__.rpartition(".")[2]),
        ]
        with subprocess.Popen(
            [*keeper, sys.executable, *arguments],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[self._hold],
            start_new_session=True,
        ) as process:
            assert process.stdout
            yield from self._lines(process.stdout.fileno(), timeout)
            return process.wait()

    def _lines(self, output: int, timeout: float) -> Generator[str, None, None]:
        deadline = time.monotonic() + timeout
        rest = b""
        while True:
            self._session.require_connection()
            if time.monotonic() > deadline:
                raise CheckFailed(f"its Python did not finish within {timeout:g} seconds")
            if not select.select([output], [], [], 0.1)[0]:
                continue
            data = os.read(output, 1 << 20)
            *lines, rest = (rest + data).split(b"\n")
            if rest and (not data or len(rest) > MAX_LINE):
                lines, rest = [*lines, rest], b""
            yield from (line.decode(errors="replace") for line in lines)
            if not data:
                return
