"""Restart a service, and wait until a new process is seen to run what was deployed."""

from __future__ import annotations

import os
import subprocess
import time
from contextlib import suppress

from patchkit.errors import CheckFailed
from patchkit.remote.errors import indent
from patchkit.remote.service import client, discover, log, servers, systemd
from patchkit.remote.service.flag_files import VARIABLE
from patchkit.remote.service.servers import ServerProcess
from patchkit.remote.service.settings import Service
from patchkit.remote.session import Session
from patchkit.remote.site import disk
from patchkit.remote.site.install import Install


def restart(session: Session, service: Service, *, inspect: bool = True) -> bool:
    """Return whether a health address answered. Raise CheckFailed, with the log, unless it is up.

    With `inspect`, the new process must also import the deployed package and have its flags.
    """
    began = time.time()
    watch = _Watch(session, service, inspect)
    try:
        _run_command(session.install, service)
        return watch.until_up(deadline=time.monotonic() + service.timeout - (time.time() - began))
    except CheckFailed as error:
        lines = log.since(session.install, service, began)
        shown = indent(lines, len(lines)) or "  (empty; see `log` in docs/service.md)"
        raise CheckFailed(f"{error.message}. The service's log:\n{shown}", error.hint) from error


def _run_command(install: Install, service: Service) -> None:
    command, env = list(service.restart), dict(os.environ)
    if service.unit:
        if systemd.show(service.unit).needs_reload:  # What was checked is the unit's text.
            with suppress(CheckFailed):  # A user may be allowed to restart, but not to reload.
                systemd.reload()
        systemd.reset_failed(service.unit)
        command = systemd.restart_command(service.unit)
    else:
        env[VARIABLE] = " ".join(service.flag_file(install).flags())
    # A file, not a pipe: a server that the command leaves running keeps it open.
    output, sink = log.restart_output(install, service), os.devnull
    with suppress(OSError):
        disk.write(output, b"", disk.Rights.beside(output)._replace(mode=0o600))
        sink = str(output)
    try:
        with open(sink, "ab") as stream:
            status = subprocess.call(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                timeout=service.timeout,
                start_new_session=True,
            )
    except OSError as error:
        raise CheckFailed(f"{command[0]} did not start: {error.strerror}") from error
    except subprocess.TimeoutExpired:
        raise CheckFailed(f"{command[0]} did not return in {service.timeout} seconds") from None
    if status:
        raise CheckFailed(f"{command[0]} ended with status {status}")


class _Watch:
    """Follows a service through one restart. Create it before the restart."""

    def __init__(self, session: Session, service: Service, inspect: bool) -> None:
        self._session, self._service, self._inspect = session, service, inspect
        self._flags = service.flag_file(session.install).flags()
        own = service.servers(session.install)
        self._old = {server.pid: server for server in (*servers.running(), *own)}
        self._seen: dict[int, ServerProcess] = {}
        self._inspected: set[int] = set()
        # Otherwise the server may be one that we cannot see, as in a container.
        self._needs_process = bool(
            own or self._flags or (not service.health and service.startup([]).commands)
        )

    def until_up(self, deadline: float) -> bool:
        service, pause = self._service, 0.05
        restarts = systemd.show(service.unit).restarts if service.unit else 0
        up_since = None
        while True:
            new = self._new_servers(restarts)
            has_stayed_up = up_since is not None and time.monotonic() >= up_since + service.stay_up
            if up_since is None or has_stayed_up:
                problem = self._not_up(new, timeout=min(60, max(5, deadline - time.monotonic())))
                if problem is None and (has_stayed_up or not self._needs_watching(new)):
                    return self._conclude(new)
                if problem and time.monotonic() > deadline:
                    raise CheckFailed(
                        f"the service was not healthy within {service.timeout} seconds ({problem})"
                    )
                up_since = None if problem else time.monotonic()
            time.sleep(pause if up_since is None else 0.25)
            pause = min(pause * 1.5, 1)

    def _needs_watching(self, new: list[ServerProcess]) -> bool:
        service = self._service
        return service.stay_up > 0 and bool(new or service.unit or service.health)

    def _new_servers(self, restarts: int) -> list[ServerProcess]:
        """Raises as soon as it is plain that the restart has failed."""
        service = self._service
        unit = systemd.show(service.unit) if service.unit else None
        new = [s for s in service.servers(self._session.install) if s.pid not in self._old]
        self._seen.update((server.pid, server) for server in new)
        has_crashed = unit is not None and (unit.is_down or unit.restarts > restarts)
        if has_crashed or not all(server.is_alive() for server in self._seen.values()):
            raise CheckFailed(
                f"{service.unit} stopped after the restart"
                if service.unit
                else "the new server ended before it was healthy, or soon after"
            )
        for server in new:
            if server.is_standard:  # Another program may be a wrapper that has yet to start one.
                self._require_deployed(server)
        return new

    def _not_up(self, new: list[ServerProcess], timeout: float) -> str | None:
        """What is still missing, if anything."""
        service = self._service
        health = service.health_of(new)
        for old in self._old.values():
            # It would answer in the new one's place, as when `service` names the wrong unit.
            is_ours = servers.imports(old.command, self._session.install)
            is_unreplaced = not new and (is_ours or old.command.port == service.health_port)
            in_the_way = is_unreplaced or any(map(old.shares_address_with, new))
            if in_the_way and old.is_standard and old.is_alive():
                return f"the old server, process {old.pid}, is still running"
        if self._needs_process and not new:
            return "no new server process has started"
        for server in new:
            is_asked = health and server.command.port == service.health_port
            if server.is_standard and not is_asked and not server.is_listening():
                return f"process {server.pid} does not listen on port {server.command.port}"
        failure = client.try_health(health, timeout) if health else None
        return failure and f"{health}: {failure.reason}"

    def _conclude(self, new: list[ServerProcess]) -> bool:
        for server in new:
            self._require_deployed(server)
        if not new and self._inspect:
            self._session.warn(
                "saw no new SGLang process, so could not check what the service runs"
            )
        return self._service.health_of(new) is not None

    def _require_deployed(self, server: ServerProcess) -> None:
        if not self._inspect or (server.pid in self._inspected and server.is_standard):
            return
        install = self._session.install
        package = discover.package_imported_by(server.command, install)
        if package is None:
            self._session.warn(f"could not tell which SGLang process {server.pid} imports")
        elif package != install.package:
            raise CheckFailed(
                f"the new server imports {package}, not {install.package}",
                "correct the service's PYTHONPATH or working directory, or the host's `python`.",
            )
        if not server.command.has(self._flags):
            raise CheckFailed(
                "the new server was started without the host's `flags`",
                f"{self._service.flag_file(install).instruction()}.",
            )
        if server.is_standard:
            self._inspected.add(server.pid)
