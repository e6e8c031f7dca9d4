"""The SGLang servers that are running on this host, as /proc shows them."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchkit.remote.package.install import PACKAGE, Install

DEFAULT_PORT = "30000"


class Launch(NamedTuple):
    """A command that starts SGLang. `flags` may hold an API key, and never leaves the host."""

    python: str | None
    flags: list[str]
    folder: str
    # A copy of the package that the working folder or PYTHONPATH puts ahead of the installed one.
    shadow: Path | None

    @property
    def port(self) -> str:
        return dict(flag_values(self.flags)).get("--port") or DEFAULT_PORT

    def runs(self, install: Install) -> bool:
        if self.shadow:
            return self.shadow == install.package
        return self.python is not None and _home(self.python) == _home(sys.executable)


class Server(NamedTuple):
    pid: int
    started: float
    launch: Launch


def _home(python: str) -> str:
    """An environment is known by its bin folder: the programs in it are links to elsewhere."""
    return os.path.realpath(os.path.dirname(python))


def flag_values(flags: Sequence[str]) -> list[tuple[str, str | None]]:
    """Each long flag with its first value."""
    pairs: list[tuple[str, str | None]] = []
    for index, word in enumerate(flags):
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word.partition("=")
            if not equals:
                value = next((w for w in flags[index + 1 : index + 2] if w[:2] != "--"), "")
            pairs.append((name, value or None))
    return pairs


def read_launch(words: Sequence[str], environment: Mapping[str, str], folder: str) -> Launch | None:
    """Understand `python -m sglang.launch_server ...` and `sglang serve ...`."""
    for index, word in enumerate(words):
        before = words[:index]
        as_module = word == f"{PACKAGE}.launch_server" and "-m" in before[-1:]
        as_script = word == "serve" and [os.path.basename(w) for w in before[-1:]] == [PACKAGE]
        if not as_module and not as_script:
            continue
        pythons = [w for w in before if os.path.basename(w).startswith("python")]
        program = pythons[-1] if pythons else before[-1]
        if "/" not in program:
            program = shutil.which(program, path=environment.get("PATH")) or ""
        python = os.path.normpath(os.path.join(folder, program)) if program else None
        if python and not pythons:
            python = os.path.join(os.path.dirname(python), "python")
        ahead = [folder] if as_module else []
        ahead += filter(None, environment.get("PYTHONPATH", "").split(":"))
        copies = (os.path.join(folder, entry, PACKAGE) for entry in ahead)
        shadow = next(
            (Path(c).resolve() for c in copies if os.path.isfile(f"{c}/__init__.py")), None
        )
        return Launch(python, list(words[index + 1 :]), folder, shadow)
    return None


def running() -> list[Server]:
    servers = {}
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError):  # It may end while we look.
            words = _strings(f"/proc/{pid}/cmdline")
            # A wrapper such as `timeout` or `sudo` shows the same words as its child.
            if words and os.path.basename(words[0]).startswith("python"):
                launch = read_launch(words, *_surroundings(pid))
                if launch:
                    fields = _status(int(pid))
                    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
                    started = booted + (int(fields[19]) + 1) / os.sysconf("SC_CLK_TCK")
                    servers[int(pid)] = (int(fields[1]), Server(int(pid), started, launch))
    return [server for parent, server in servers.values() if parent not in servers]


def running_from(install: Install) -> list[Server]:
    return [server for server in running() if server.launch.runs(install)]


def is_alive(pid: int) -> bool:
    """By its state, since its command line is empty for a moment when it calls exec."""
    try:
        return _status(pid)[0] not in (b"Z", b"X")
    except OSError:
        return False


def _status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the program's name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _strings(path: str) -> list[str]:
    return [os.fsdecode(word) for word in Path(path).read_bytes().split(b"\0")[:-1]]


def _surroundings(pid: str) -> tuple[dict[str, str], str]:
    try:
        pairs = (entry.partition("=") for entry in _strings(f"/proc/{pid}/environ"))
        return {name: value for name, _, value in pairs}, os.readlink(f"/proc/{pid}/cwd")
    except PermissionError:  # Another user's.
        return {}, "/"
