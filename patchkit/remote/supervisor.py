"""A program: run a command, and leave none of its processes behind.

It stops them when the command ends or when its own standard input closes. The agent holds the
other end of that pipe, so it closes even if the agent is killed.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE = 15
_PR_SET_CHILD_SUBREAPER = 36


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stream:
            state, parent = stream.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(pid))
    family = [os.getpid()]
    for member in family:
        family += children.get(member, ())
    return family[1:]


def _signal_all(number: int) -> bool:
    members = _descendants()
    for pid in members:
        with suppress(OSError):
            os.kill(pid, number)
    return bool(members)


def main(command: list[str]) -> int:
    with suppress(ImportError, AttributeError):
        import ctypes

        # Orphans then become our children, even those that started a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    while child.poll() is None and not select.select([0], [], [], 0.02)[0]:
        pass
    start = time.monotonic()
    number = signal.SIGTERM.value
    while _signal_all(number) and (waited := time.monotonic() - start) < 2 * GRACE:
        number = signal.SIGKILL.value if waited > GRACE else 0
        time.sleep(0.05)
    status = child.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
