"""A program that runs a command and leaves none of its processes behind. See `processes`.

Arguments: the descriptor of a control socket, the seconds of grace, and the command. It sends the
command's process id on the socket. It stops the command when the socket closes, which happens
even if the process at the other end is killed. It imports nothing of patchkit's.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE = 30  # Seconds for killed processes to go; one may be stuck in a GPU driver.


def main(control: int, grace: float, command: list[str]) -> int:
    with suppress(ImportError, AttributeError):
        import ctypes

        # Orphans then become our children, even those that started a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(control, False)
    child = _start(command)

    def stop_when_told() -> None:
        with suppress(OSError):
            os.write(control, b"%d" % child)
            os.read(control, 1)
        if grace:
            _signal(child, signal.SIGTERM)
            time.sleep(grace)
        _signal(child, signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda *_: _signal(child, signal.SIGKILL))
    threading.Thread(target=stop_when_told, daemon=True).start()
    ended = None
    while ended != child:
        ended, status = os.wait()
    _signal(-child, signal.SIGKILL)
    _end_descendants()
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _start(command: list[str]) -> int:
    if child := os.fork():
        return child
    try:
        os.setsid()
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _end_descendants() -> None:
    deadline = time.monotonic() + _PATIENCE
    with suppress(ChildProcessError):  # Raised once no child is left.
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in _children():  # Theirs become ours for the next turn.
                    _signal(pid, signal.SIGKILL)
                time.sleep(0.01)


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stream:
            if int(stream.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(pid))
    return children


def _signal(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
