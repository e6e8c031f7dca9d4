"""The service that runs SGLang on this host: its command, its restart and its health."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from patchkit.errors import BadInput, CheckFailed, Refused
from patchkit.remote.deploy import disk
from patchkit.remote.errors import indent
from patchkit.remote.package.install import Install
from patchkit.remote.service import servers, systemd
from patchkit.remote.service.servers import Launch
from patchkit.remote.session import Session

LOG_LINES = 30
_SETTLE = 3  # Seconds that a unit with no health check must stay up.


class Service(NamedTuple):
    """Either a systemd `unit` or a `restart` command."""

    unit: str | None
    restart: Sequence[str]
    health: str | None
    timeout: float
    log: str | None

    def launches(self, session: Session) -> list[Launch]:
        """How a restart would start SGLang, as far as that can be read; else how it runs now."""
        install = session.install
        if self.unit:
            unit = systemd.show(self.unit)
            configured = _launches_in(unit.command, unit.environment, unit.folder)
        elif not shutil.which(self.restart[0]):
            raise BadInput(f"it has no program {self.restart[0]}", "correct `restart`.")
        else:
            configured = _launches_in(self.restart, dict(os.environ), os.getcwd())
        for launch in configured:
            if launch.shadow and launch.shadow != install.package:
                raise Refused(
                    f"its service imports {launch.shadow}, which shadows {install.package}",
                    "take that folder out of the service's PYTHONPATH or working directory.",
                )
        found = self._on_port(servers.running()) or servers.running_from(install)
        running = [server.launch for server in found]
        for launch in (*configured, *running):
            if launch.python and not launch.runs(install):
                session.warn(f"its service runs {launch.python}, which is another environment")
        # A script's variables can hide flags that the running server shows.
        hidden = any("$" in word for launch in configured for word in launch.flags)
        return configured + (running if hidden or not configured else [])

    def restart_and_wait(self, install: Install) -> None:
        """Raise a PatchkitError that shows the service's log, unless it comes up."""
        began = time.time()
        # A server that outlives the restart would answer the health check for the new one.
        old = {server.pid for server in self._on_port(servers.running())}
        output = install.state / "restart.log"
        problem = self._restart(output) or self._wait(old, began)
        if problem:
            log = _tail(output) + (_tail(Path(self.log)) if self.log else [])
            if self.unit:
                log += systemd.log(self.unit, began, LOG_LINES).splitlines()
            shown = (
                indent(log[-2 * LOG_LINES :], 2 * LOG_LINES)
                or "  (empty; see `log` in docs/hosts.md)"
            )
            raise CheckFailed(f"{problem}. The service's log:\n{shown}")

    def is_healthy(self) -> bool:
        """True too where there is no check to fail."""
        return not self.health or _fetch(self.health, min(60, self.timeout)) is None

    def _on_port(self, among: list[servers.Server]) -> list[servers.Server]:
        """Those that the health check reaches."""
        port = urlsplit(self.health or "").netloc.rpartition(":")[2]
        return [server for server in among if server.launch.port == port]

    def _restart(self, output: Path) -> str | None:
        if self.unit:
            systemd.reset_failed(self.unit)
        command = systemd.restart_command(self.unit) if self.unit else list(self.restart)
        # A file, not a pipe: a server that the command leaves running keeps it open.
        sink = os.devnull
        with suppress(OSError):
            disk.write(output, b"", disk.Rights.beside(output)._replace(mode=0o600))
            sink = str(output)
        try:
            with open(sink, "ab") as stream:
                status = subprocess.call(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=stream,
                    stderr=stream,
                    timeout=self.timeout,
                    start_new_session=True,
                )
        except OSError as error:
            return f"{command[0]} did not start: {error.strerror}"
        except subprocess.TimeoutExpired:
            return f"{command[0]} did not return within {self.timeout:g} seconds"
        return f"{command[0]} ended with status {status}" if status else None

    def _wait(self, old: set[int], began: float) -> str | None:
        deadline = time.monotonic() + self.timeout - (time.time() - began)
        restarts = systemd.show(self.unit).restarts if self.unit else 0
        settled = time.monotonic() + (_SETTLE if self.unit else 0)
        pause = 0.05
        new: set[int] = set()
        # The unit's state or the process table may show the end first; it is the same event.
        ended = (
            f"{self.unit} stopped after the restart"
            if self.unit
            else "the new server ended before it was healthy"
        )
        while True:
            if self.unit:
                unit = systemd.show(self.unit)
                if unit.state in ("failed", "inactive") or unit.restarts > restarts:
                    return ended
            running = servers.running()
            new |= {server.pid for server in self._on_port(running) if server.started >= began}
            if new and not any(map(servers.is_alive, new)):
                return ended
            if not self.health:
                problem = None if time.monotonic() >= settled else "too early to tell"
            elif survivors := old & {server.pid for server in running}:
                problem = f"the old server, process {min(survivors)}, is still running"
            else:
                problem = _fetch(self.health, min(60, max(1, deadline - time.monotonic())))
            if problem is None:
                return None
            if self.health and time.monotonic() > deadline:
                return f"the service was not healthy within {self.timeout:g} seconds ({problem})"
            time.sleep(pause)
            pause = min(pause * 1.5, 2)


def _launches_in(command: Sequence[str], environment: dict[str, str], folder: str) -> list[Launch]:
    """SGLang's command lines in `command`, in a `sh -c` text, or in a script that it names."""
    if launch := servers.read_launch(command, environment, folder):
        return [launch._replace(flags=_first_command(launch.flags))]
    texts = list(command)
    for word in command:
        path = Path(folder, word)
        with suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_size < 1 << 16:
                texts.append(path.read_text(encoding="utf-8"))
    launches = []
    for line in "\n".join(texts).replace("\\\n", " ").splitlines():
        words = systemd.split_words(systemd.expand(line, environment))
        if launch := servers.read_launch(words, environment, folder):
            # The script may change folder and PATH first, so only the flags are certain.
            launches.append(Launch(None, _first_command(launch.flags), folder, None))
    return [launch for launch in launches if launch.flags]


def _first_command(words: list[str]) -> list[str]:
    for index, word in enumerate(words):
        if word.lstrip("12")[:1] in ("|", "&", ";", ">", "<"):
            return words[:index]
        if word[-1:] in (";", "&"):
            return [*words[:index], word[:-1]]
    return words


def _fetch(url: str, timeout: float) -> str | None:
    """None if it answers with success. No proxy is used: the URL is the host's own."""
    import http.client

    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=timeout)
    try:
        connection.request("GET", f"{parts.path or '/'}?{parts.query}".removesuffix("?"))
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        return getattr(error, "strerror", None) or str(error)
    finally:
        connection.close()
    return None if 200 <= status < 300 else f"HTTP status {status}"


def _tail(path: Path) -> list[str]:
    try:
        with open(path, "rb") as stream:
            stream.seek(max(0, path.stat().st_size - (1 << 16)))
            return stream.read().decode(errors="replace").splitlines()[-LOG_LINES:]
    except OSError:
        return []
