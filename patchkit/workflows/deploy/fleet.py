"""Change several hosts: check them all, then a canary, then the rest, and stop at a failure."""

from __future__ import annotations

import getpass
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from patchkit.errors import BadInput, PatchkitError
from patchkit.remote.deploy import operations
from patchkit.remote.deploy.messages import DeployRequest, DeployResult, OldServer, for_host
from patchkit.remote.deploy.steps import TakenOff
from patchkit.remote.service.settings import Service
from patchkit.targets.connection import Connection, connect
from patchkit.targets.host import Host
from patchkit.targets.parallel import each


@dataclass(frozen=True)
class RolloutOptions:
    """`restart` is None to restart where that is due."""

    dry_run: bool = False
    force: bool = False
    restart: bool | None = None
    parallel: int = 4


@dataclass(frozen=True)
class HostResult:
    """`outcome` is "done", "unchanged", "planned" (a dry run), "failed" or "skipped"."""

    host: str
    outcome: str
    package: str | None = None
    series: list[str] = field(default_factory=list)
    scratch: bool = False
    files: dict[str, str] = field(default_factory=dict)
    taken_off: list[TakenOff] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    flags_before: list[str] = field(default_factory=list)
    switch: str | None = None
    restart: bool = False
    stopped: bool = False
    health: str | None = None
    healthy: bool | None = None
    live: list[dict[str, Any]] = field(default_factory=list)
    kept: str | None = None
    old_servers: list[OldServer] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    error: PatchkitError | None = None


Operation = Callable[[Connection, DeployRequest], DeployResult]
Group = tuple[Host, ...]
"""Hosts that are one environment on one machine. One transaction serves them all."""


def roll_out(
    hosts: Sequence[Host], operation: Operation, options: RolloutOptions
) -> list[HostResult]:
    if options.restart and (bare := [h.name for h in hosts if not h.service_settings()]):
        raise BadInput(f"{bare[0]} has nothing to restart", "give it a `service` or a `restart`.")
    with ExitStack() as stack:
        rollout = _Rollout(operation, options, stack)
        stack.callback(rollout.stop.set)
        groups = rollout.connect(hosts)
        if options.dry_run or len(hosts) == 1:
            rollout.run(groups, options.dry_run)
        else:
            rollout.run(groups, dry_run=True)
            due = [group for group in groups if rollout.results[group[0]].outcome == "planned"]
            rollout.run(due[:1], dry_run=False)
            rollout.run(due[1:], dry_run=False)
        return [rollout.results[host] for host in hosts]


class _Rollout:
    def __init__(self, operation: Operation, options: RolloutOptions, stack: ExitStack) -> None:
        self._operation, self._options, self._stack = operation, options, stack
        self._connections: dict[Host, Connection] = {}
        self.results: dict[Host, HostResult] = {}
        self.stop = threading.Event()

    def connect(self, hosts: Sequence[Host]) -> list[Group]:
        """Log in to each host, and group those that answer."""

        def place_of(host: Host) -> str:
            self._connections[host] = self._stack.enter_context(connect(host))
            return self._connections[host].call(operations.place) if len(hosts) > 1 else ""

        groups: dict[str, list[Host]] = {}
        for host, place in zip(hosts, each(hosts, place_of, self._options.parallel), strict=True):
            if isinstance(place, PatchkitError):
                self._fail((host,), place)
            else:
                groups.setdefault(place, []).append(host)
        return [tuple(group) for group in groups.values()]

    def run(self, groups: Sequence[Group], dry_run: bool) -> None:
        each(groups, lambda group: self._run(group, dry_run), self._options.parallel)

    def _run(self, group: Group, dry_run: bool) -> None:
        if self.stop.is_set() and not dry_run:
            self.results.update({host: HostResult(host.name, "skipped") for host in group})
            return
        try:
            request = _request(group, self._options, dry_run)
            reply = self._operation(self._connections[group[0]], request)
        except PatchkitError as error:
            self._fail(group, error)
            return
        for host in group:
            result = HostResult(host.name, **for_host(reply, host.service_settings()))
            # The compiling and importing was done in the first pass.
            checked = self.results[host].seconds if host in self.results else {}
            self.results[host] = replace(result, seconds={**result.seconds, **checked})

    def _fail(self, group: Group, error: PatchkitError) -> None:
        self.stop.set()
        self.results.update({host: HostResult(host.name, "failed", error=error) for host in group})


def _request(group: Group, options: RolloutOptions, dry_run: bool) -> DeployRequest:
    services: dict[str, Service] = {}
    for host in group:
        service = host.service_settings()
        if service and services.setdefault(service.key, service) != service:
            raise BadInput(
                f"{host.name} shares its environment with another host, and patchkit cannot tell "
                "their services apart",
                "give each its own `service`, or a `health` address with its own port.",
            )
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # A container's user may have no name.
        user = getpass.getuser()
    return DeployRequest(
        by=f"{user}@{os.uname().nodename}",
        services=tuple(services.values()),
        restart=options.restart,
        force=options.force,
        dry_run=dry_run,
        require_gpu_receipt=any(host.require_gpu_receipt for host in group),
        protect=any(host.protect for host in group),
        env=tuple(dict(group[0].env).items()),
    )
