"""Change several hosts: check them all, then a canary, then the rest, and stop at a failure."""

from __future__ import annotations

import getpass
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from patchkit.errors import PatchkitError
from patchkit.hosts.connection import Connection, connect
from patchkit.hosts.host import Host
from patchkit.hosts.parallel import each


@dataclass(frozen=True)
class Options:
    dry_run: bool = False
    force: bool = False
    restart: bool = True
    parallel: int = 4


@dataclass(frozen=True)
class HostResult:
    """`outcome` is "done", "unchanged", "planned" (a dry run), "failed" or "skipped"."""

    host: str
    outcome: str
    package: str | None = None
    series: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    switch: str | None = None
    restart: bool = False
    healthy: bool | None = None
    kept: str | None = None
    old_servers: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    error: PatchkitError | None = None


Operation = Callable[[Connection, dict[str, Any]], Any]
"""Calls the agent with the given options, and returns its reply."""


def roll_out(hosts: Sequence[Host], operation: Operation, options: Options) -> list[HostResult]:
    connections: dict[Host, Connection] = {}
    stop = threading.Event()

    def run(host: Host, dry_run: bool) -> HostResult:
        try:
            if host not in connections:
                connections[host] = stack.enter_context(connect(host))
            reply = operation(connections[host], _agent_options(host, options, dry_run))
            return HostResult(host.name, **reply)
        except PatchkitError as error:
            stop.set()
            return HostResult(host.name, "failed", error=error)

    def run_all(chosen: Sequence[Host], dry_run: bool) -> dict[Host, HostResult]:
        def unless_stopped(host: Host) -> HostResult:
            if stop.is_set() and not dry_run:
                return HostResult(host.name, "skipped")
            return run(host, dry_run)

        outcomes = zip(chosen, each(chosen, unless_stopped, options.parallel), strict=True)
        return {host: result for host, result in outcomes if isinstance(result, HostResult)}

    with ExitStack() as stack:
        stack.callback(stop.set)
        if options.dry_run or len(hosts) == 1:
            return list(run_all(hosts, options.dry_run).values())
        results = run_all(hosts, dry_run=True)
        due = [host for host in hosts if results[host].outcome == "planned"]
        for wave in (due[:1], due[1:]):
            for host, result in run_all(wave, dry_run=False).items():
                # The compiling and importing was done in the first pass.
                seconds = {**result.seconds, **results[host].seconds}
                results[host] = replace(result, seconds=seconds)
        return list(results.values())


def _agent_options(host: Host, options: Options, dry_run: bool) -> dict[str, Any]:
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # A container's user may have no name.
        user = getpass.getuser()
    return {
        "by": f"{user}@{os.uname().nodename}",
        "service": host.service_settings(),
        "require_gpu_receipt": host.require_gpu_receipt,
        "restart": options.restart,
        "force": options.force,
        "dry_run": dry_run,
    }
