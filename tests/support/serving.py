"""Run `patchkit serve` in the background."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from tests.support.ssh import wait_until


def command_lines():
    """What `ps` shows to every user."""
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            yield file.read_text(errors="replace")


@contextmanager
def serving(patchkit, *arguments, seconds=600):
    """Yields its `url`, `curl` line, `key`, `process` and `output()`, then presses Ctrl-C."""
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(
            [sys.executable, "-m", "patchkit", "serve", *map(str, arguments)],
            cwd=patchkit.root,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):

        def output():
            return os.pread(log.fileno(), 1 << 24, 0).decode()

        try:
            wait_until(lambda: "\n  curl" in output() or process.poll() is not None, seconds)
            found = re.search(r"  (curl (http://[\d.:]+).*)\n", output())
            assert found, output()[-6000:]
            key = re.search(r'Bearer (\S+)"', found[1])
            yield SimpleNamespace(
                url=found[2], curl=found[1], key=key and key[1], process=process, output=output
            )
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
