"""status HOST: what a host runs, as the host itself tells it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from patchkit.errors import PatchkitError
from patchkit.hosts.config import find_hosts
from patchkit.hosts.connection import connect
from patchkit.hosts.host import Host
from patchkit.hosts.parallel import each
from patchkit.remote.deploy import deployment_status
from patchkit.workspace import Workspace


@dataclass(frozen=True)
class Deployment:
    series: list[str]
    version: str
    tree: str
    when: str
    by: str
    files: int


@dataclass(frozen=True)
class HostStatus:
    host: str
    python: str | None = None
    package: str | None = None
    version: str | None = None
    editable: bool = False
    deployment: Deployment | None = None
    history: list[Deployment] = field(default_factory=list)
    wiped: Deployment | None = None
    drift: dict[str, str] = field(default_factory=dict)
    restart_due: bool = False
    old_servers: list[dict[str, Any]] = field(default_factory=list)
    unchecked_restart: bool = False
    locked_by: str | None = None
    error: PatchkitError | None = None


def host_status(workspace: Workspace, specs: Sequence[str]) -> list[HostStatus]:
    hosts = find_hosts(workspace, specs)
    return [
        HostStatus(host.name, error=result) if isinstance(result, PatchkitError) else result
        for host, result in zip(hosts, each(hosts, _ask), strict=True)
    ]


def _ask(host: Host) -> HostStatus:
    with connect(host) as connection:
        reply = connection.call(deployment_status.status)
        for key in ("deployment", "wiped"):
            reply[key] = reply[key] and Deployment(**reply[key])
        reply["history"] = [Deployment(**earlier) for earlier in reply["history"]]
        return HostStatus(host.name, **reply)
