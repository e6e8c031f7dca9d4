"""Log in to hosts one at a time wherever ssh may ask the user something."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import threading
from contextlib import suppress

from patchkit.targets.host import Host

# How long a passphrase or a second factor may take. sshd's LoginGraceTime is usually shorter.
PATIENCE = 600
# ssh runs this as soon as it is authenticated, so the first output marks the end of the login.
_MARK = ("-oPermitLocalCommand=yes", "-oLocalCommand=echo")
_turn = threading.Lock()
_interrupted = threading.Event()


def start(host: Host) -> tuple[subprocess.Popen[bytes], bool]:
    """Start the process that reaches `host`.

    Also return whether it may prompt the user before its first output.
    """
    if (options := _interactive_options(host)) is None:
        return _spawn(host, ()), False
    _turn.acquire()
    try:
        if _interrupted.is_set():
            raise KeyboardInterrupt
        process = _spawn(host, options)
        assert process.stdout
        output = os.dup(process.stdout.fileno())
    except BaseException:
        _turn.release()
        raise
    threading.Thread(target=_pass_turn, args=(process, output), daemon=True).start()
    return process, True


def _spawn(host: Host, options: tuple[str, ...]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        host.shell_command(*options),
        cwd=host.start_in,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        # Ctrl-C must not reach a local agent. ssh needs the terminal for its questions.
        start_new_session=host.is_local,
    )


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


def _interactive_options(host: Host) -> tuple[str, ...] | None:
    """The ssh options for a login that may ask the user something; None if it cannot."""
    if not host.uses_ssh or not (os.environ.get("SSH_ASKPASS") or _has_terminal()):
        return None
    settings = _ssh_settings(host)
    if not settings or "proxyjump" in settings or "proxycommand" in settings:
        return _MARK  # A jump host's questions would count against ConnectTimeout.
    if settings.get("batchmode") == "yes":
        return None
    return (*_MARK, f"-oConnectTimeout={host.timeout}")


def _has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0):
        return True
    return False


def _ssh_settings(host: Host) -> dict[str, str]:
    """What `ssh -G` prints. Empty if a replacement for ssh does not know that option."""
    try:
        output = subprocess.check_output(
            host.shell_command("-G"),
            cwd=host.start_in,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=5,
            start_new_session=True,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = output.decode(errors="replace").splitlines()
    return dict(line.split(" ", 1) for line in lines if " " in line)
