"""Child processes that cannot outlive the code that started them."""

import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from patchkit.remote import shipping, supervisor


class Supervised(subprocess.Popen[str]):
    """A command under `supervisor`. It ends only when all of the command's descendants have."""

    def __init__(self, command: Sequence[str], grace: float, **options: Any) -> None:
        program = shipping.source_of(supervisor).decode()
        self._control, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(grace), *command]
            super().__init__(
                [sys.executable, "-I", "-S", "-c", program, *arguments],
                stdin=options.pop("stdin", subprocess.DEVNULL),
                pass_fds=[theirs.fileno(), *options.pop("pass_fds", ())],
                start_new_session=True,
                encoding="utf-8",
                errors="replace",
                **options,
            )

    @cached_property
    def command_pid(self) -> int:
        """The command's own process, which leads its process group. `pid` is the supervisor's."""
        return int(self._control.recv(32) or self.pid)

    def stop(self) -> None:
        self._control.close()
        self.wait()


@contextmanager
def supervised(command: Sequence[str], *, grace: float = 0, **options: Any) -> Iterator[Supervised]:
    """Start a command, and end it with all its descendants on the way out, or if we are killed.

    `grace` is how many seconds it gets to clean up after SIGTERM. `options` are Popen's.
    """
    process = Supervised(command, grace, **options)
    try:
        yield process
    finally:
        process.stop()
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            with suppress(BrokenPipeError):
                pipe.close()


def run(
    command: Sequence[str], *, timeout: float | None, input: str | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """`subprocess.run` with captured text, but descendants end with the command."""
    pipe = subprocess.PIPE
    with supervised(command, stdin=pipe, stdout=pipe, stderr=pipe, **options) as process:
        stdout, stderr = process.communicate(input, timeout)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that `finally` blocks clean up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]

    def unwind(number: int, _frame: object) -> None:
        for other in numbers:  # A second signal must not cut the clean-up short.
            signal.signal(other, signal.SIG_IGN)
        raise SystemExit(128 + number)

    before = {number: signal.signal(number, unwind) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
