"""The ladder's side of the probe: one process, so that SGLang is imported once for two rungs."""

from __future__ import annotations

import json
import select
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from patchkit.launch.runtime import Runtime
from patchkit.launch.server import LaunchFailed
from patchkit.remote import processes

Failure = dict[str, Any]  # As `probe.describe` makes it.


class Prober:
    def __init__(self, process: subprocess.Popen[str], log: IO[str], timeout: float) -> None:
        assert process.stdin and process.stdout
        self._questions, self._answers = process.stdin, process.stdout
        self._log, self._timeout = log, timeout

    def ask(self, kind: str, items: Sequence[object]) -> None:
        with suppress(BrokenPipeError):  # `answer` says why it died.
            print(json.dumps({kind: items}), file=self._questions, flush=True)

    def answer(self) -> list[Failure | None]:
        """For each item asked about: None, or how it failed."""
        what = f"Python gave no answer in {self._timeout:g} s"
        if select.select([self._answers], [], [], self._timeout)[0]:
            if line := self._answers.readline():
                return json.loads(line)
            what = "Python exited"
        self._log.seek(0)
        raise LaunchFailed(what, self._log.read())


@contextmanager
def prober(runtime: Runtime, timeout: float) -> Iterator[Prober]:
    command = [str(runtime.python), "-X", "faulthandler", "-m", f"{__package__}.probe"]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory(prefix="patchkit-") as scratch,
        tempfile.TemporaryFile("a+", errors="replace") as log,
        processes.supervised(
            command, env=runtime.environ(), cwd=scratch, stdin=pipe, stdout=pipe, stderr=log
        ) as process,
    ):
        yield Prober(process, log, timeout)
