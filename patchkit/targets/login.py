"""Log in to hosts one at a time wherever ssh may ask the user something."""

import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

# How long a passphrase or a second factor may take. sshd's LoginGraceTime is usually shorter.
PATIENCE = 600
# ssh runs this as soon as it is authenticated, so the first output marks the end of the login.
_MARK = ("-oPermitLocalCommand=yes", "-oLocalCommand=echo")
_turn = threading.Lock()
_interrupted = threading.Event()


def can_ask() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0):
        return True
    return bool(os.environ.get("SSH_ASKPASS"))


def options(settings: Mapping[str, str], timeout: int) -> tuple[str, ...] | None:
    """The ssh options for a login with these `ssh -G` settings; None if it asks nothing."""
    if not settings or "proxyjump" in settings or "proxycommand" in settings:
        return _MARK  # A jump host's questions would count against ConnectTimeout.
    if settings.get("batchmode") == "yes":
        return None
    return (*_MARK, f"-oConnectTimeout={timeout}")


def in_turn(spawn: Callable[[], subprocess.Popen[bytes]]) -> subprocess.Popen[bytes]:
    """Start ssh once the login before it has ended."""
    _turn.acquire()
    try:
        if _interrupted.is_set():
            raise KeyboardInterrupt
        process = spawn()
        assert process.stdout
        output = os.dup(process.stdout.fileno())
    except BaseException:
        _turn.release()
        raise
    threading.Thread(target=_pass_turn, args=(process, output), daemon=True).start()
    return process


def _pass_turn(process: subprocess.Popen[bytes], output: int) -> None:
    try:
        poll = select.poll()
        poll.register(output, select.POLLIN)
        if not any(event & select.POLLIN for _, event in poll.poll(PATIENCE * 1000)):
            with suppress(subprocess.TimeoutExpired):
                if process.wait(1) == -signal.SIGINT:  # After Ctrl-C, ask for no other host.
                    _interrupted.set()
    finally:
        os.close(output)
        _turn.release()
