"""Child processes that cannot outlive the code that started them."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# `read` returns when the pipe closes, which happens even if this process is killed outright.
_WATCH = 'read _; kill -s TERM -- "-$1" && sleep "$2" && kill -s KILL -- "-$1"'


@contextmanager
def supervised(
    command: Sequence[str], *, grace: int = 0, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Start a command, and end it with all its descendants on the way out.

    `grace` is how many seconds it gets to clean up after SIGTERM.
    """
    options.setdefault("stdin", subprocess.DEVNULL)
    process = subprocess.Popen(
        command, start_new_session=True, encoding="utf-8", errors="replace", **options
    )
    watcher = None
    try:
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH, "watch", str(process.pid), str(grace)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        yield process
    finally:
        stop(process, grace)
        if watcher:
            watcher.kill()
            watcher.communicate()
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            with suppress(BrokenPipeError):
                pipe.close()


def stop(process: subprocess.Popen[str], grace: int = 0) -> None:
    """End the process group that `process` leads."""
    try:
        if grace and process.poll() is None:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(grace)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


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
