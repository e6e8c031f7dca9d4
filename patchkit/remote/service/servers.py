"""The SGLang servers that are running on this host, as /proc shows them."""

from __future__ import annotations

import glob
import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from patchkit.remote.sglang.launch_command import takeover
from patchkit.remote.sglang.launch_command.command import Command, command_in
from patchkit.remote.site.install import Install

ANY_ADDRESS = ("0.0.0.0", "::")
_LISTEN = "0A"  # The state of a socket in /proc/net/tcp.


class ServerProcess(NamedTuple):
    """`command` may hold an API key, and never leaves the host."""

    pid: int
    started: float
    command: Command

    def is_alive(self) -> bool:
        """By its state, since its command line is empty for a moment when it calls exec."""
        try:
            return _status(self.pid)[0] not in (b"Z", b"X")
        except OSError:
            return False

    def is_listening(self) -> bool:
        """Whether its port is open. SGLang opens it once the model has loaded."""
        return bool(sockets_on(self.command.port, self.pid))

    @property
    def url(self) -> str | None:
        """Where it answers HTTP on this host. None if it speaks only gRPC."""
        command = self.command
        if command.value_of("--grpc-mode", "--smg-grpc-mode") is not None:
            return None
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(command.host, command.host)
        scheme = "https" if command.value_of("--ssl-certfile") else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{command.port}"

    @property
    def answers_requests(self) -> bool:
        """Whether it generates by itself over HTTP: not a later node, or half of a split server."""
        rank, half = map(self.command.value_of, ("--node-rank", "--disaggregation-mode"))
        return self.url is not None and rank in (None, "0") and half in (None, "null")

    def may_import(self, install: Install) -> bool:
        return uses_our_python(self.command) or imports(self.command, install)

    def started_with(self, flags: Sequence[str]) -> bool:
        """Whether these are the deployed flags that it was started with."""
        return self.command.has(flags) and self._taken().get("flags", list(flags)) == list(flags)

    def own(self, deployed: Sequence[str]) -> Command:
        """Its command before it took its flags.

        Those are taken to be `deployed` where its environment does not say, as another user's.
        """
        taken, command = self._taken(), self.command
        given = takeover.split(taken.get("flags", deployed))
        kept = [word for g in takeover.split(command.arguments) if g not in given for word in g]
        own = (*kept, *taken.get("replaced", ()))
        return command._replace(flags=own, from_config=0).with_config()

    def _taken(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self.command.env.get(takeover.TAKEN, "{}")))
        return {}

    def is_in(self, unit: str, main_pid: int) -> bool:
        """By its control group, or by its ancestors, since `su` moves a process to another."""
        with suppress(OSError):
            if unit in takeover.control_groups(self.pid):
                return True
            pid = self.pid
            while pid > 1 and pid != main_pid:
                pid = int(_status(pid)[1])
            return main_pid != 0 and pid == main_pid
        return False

    def shares_address_with(self, other: ServerProcess) -> bool:
        hosts = {self.command.host, other.command.host}
        overlap = len(hosts) == 1 or not hosts.isdisjoint(ANY_ADDRESS)
        return overlap and self.command.port == other.command.port


def running() -> list[ServerProcess]:
    found = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ())):
        with suppress(OSError):  # It may end while we look.
            words = _python_arguments(pid)
            if command_in(words) and (command := command_in(words, *_surroundings(pid))):
                server = ServerProcess(pid, _start_time(pid), command.with_config())
                found[pid] = (int(_status(pid)[1]), server)
    # A process that a server has forked shows the same command line.
    return [server for parent, server in found.values() if parent not in found]


def running_from(install: Install) -> list[ServerProcess]:
    """Those that import this install's package."""
    return [server for server in running() if imports(server.command, install)]


def python_program(pid: int) -> list[ServerProcess]:
    """The process `pid` as a server, if it is a Python program."""
    with suppress(OSError):
        if words := tuple(_python_arguments(pid)):
            at = _script_in(words) + 1
            command = Command(words[at:], *_surroundings(pid), words[:at])
            return [ServerProcess(pid, _start_time(pid), command.with_config())]
    return []


def program_on(port: str | None) -> list[ServerProcess]:
    """The Python program of our environment that listens on `port`, as a server."""
    sockets = {f"socket:[{inode}]" for inode in sockets_on(port)}
    for link in glob.iglob("/proc/[0-9]*/fd/*") if sockets else ():
        with suppress(OSError):
            if os.readlink(link) in sockets:
                found = python_program(int(link.split("/")[2]))
                return [server for server in found if uses_our_python(server.command)]
    return []


def sockets_on(port: str | None, pid: int | str = "self") -> set[str]:
    """The inodes of the sockets that listen on `port`, in the network of process `pid`."""
    lines = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            lines += Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]
    listening = (row for row in map(str.split, lines) if row[3] == _LISTEN)
    return {row[9] for row in listening if str(int(row[1].partition(":")[2], 16)) == port}


def imports(command: Command, install: Install) -> bool:
    return command.shadow == install.package if command.shadow else uses_our_python(command)


def uses_our_python(command: Command) -> bool:
    """An environment is known by its bin folder: the programs in it are links to elsewhere."""
    ours, its = sys.executable, command.python
    return its is not None and _folder_of(its) == _folder_of(ours)


def _script_in(words: Sequence[str]) -> int:
    """The place of the script or module in a Python command, after the interpreter's options."""
    for at, word in enumerate(words[1:], 1):
        if not word.startswith("-") and words[at - 1] not in ("-W", "-X"):
            return at
    return 0


def _folder_of(program: str) -> str:
    return os.path.realpath(os.path.dirname(program))


def _python_arguments(pid: int) -> list[str]:
    """Empty for a wrapper such as `timeout` or `sudo`, which shows the same words as its child."""
    words = _strings(f"/proc/{pid}/cmdline")
    return words if words and os.path.basename(words[0]).startswith("python") else []


def _start_time(pid: int) -> float:
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + (int(_status(pid)[19]) + 1) / os.sysconf("SC_CLK_TCK")


def _status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the program's name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _strings(path: str) -> list[str]:
    return [os.fsdecode(word) for word in Path(path).read_bytes().split(b"\0")[:-1]]


def _surroundings(pid: int) -> tuple[dict[str, str], str]:
    """A process's environment and working directory."""
    try:
        pairs = (entry.partition("=") for entry in _strings(f"/proc/{pid}/environ"))
        return {name: value for name, _, value in pairs}, os.readlink(f"/proc/{pid}/cwd")
    except PermissionError:  # Another user's.
        return {}, "/"
