"""What `push`, `try` and `rollback` ask of a host, and what it answers."""

from __future__ import annotations

from typing import Any, NamedTuple, TypedDict

from patchkit.remote.deploy.ownership import TakenOff
from patchkit.remote.service.live import LiveResult
from patchkit.remote.service.settings import Service


class DeployRequest(NamedTuple):
    """`services` are those of every named host that has this environment."""

    by: str
    # Names this command on all of its hosts. Empty where each host has a command of its own.
    push: str = ""
    # False for a host that is not in patchkit.toml, which keeps the settings of one that was.
    configured: bool = True
    services: tuple[Service, ...] = ()
    # False for --no-restart, True for --restart, and None to restart where that is due.
    restart: bool | None = None
    force: bool = False
    dry_run: bool = False
    require_gpu_receipt: bool = False
    protect: bool = False
    # Variables for the import check, over the service's own.
    env: tuple[tuple[str, str], ...] = ()


class Needs(NamedTuple):
    """What a push must bring: contents by hash, and perhaps the manifest of the tree's base."""

    contents: list[str]
    manifest: bool


class OldServer(TypedDict):
    pid: int
    port: str


class ServiceResult(TypedDict):
    """`health` is what the health address said before the switch."""

    restart: bool
    healthy: bool | None
    stopped: bool
    health: str | None
    flags: list[str]
    flags_before: list[str]
    live: list[LiveResult]


class DeployResult(TypedDict):
    """`outcome` is "done", "unchanged", "planned" or "prepared". `services` is by key."""

    outcome: str
    package: str
    series: list[str]
    scratch: bool
    files: dict[str, str]
    taken_off: list[TakenOff]
    switch: str | None
    kept: str | None
    old_servers: list[OldServer]
    seconds: dict[str, float]
    services: dict[str, ServiceResult]


def for_host(result: DeployResult, service: Service | None) -> dict[str, Any]:
    """The result as one host reports it: that of the package, with that of its own service."""
    no_service = ServiceResult(
        restart=False, healthy=None, stopped=False, health=None, flags=[], flags_before=[], live=[]
    )
    # A host with no service of its own may have inherited one.
    services = result["services"]
    own = services[service.key] if service else next(iter(services.values()), no_service)
    shared = {key: value for key, value in result.items() if key != "services"}
    return {**shared, **own, "live": [test._asdict() for test in own["live"]]}
