"""What a deployment means for each service: the flags that it gets, and whether it restarts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from patchkit.errors import BadInput
from patchkit.remote.deploy import deployment_status
from patchkit.remote.deploy.messages import DeployRequest
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.service import client, systemd
from patchkit.remote.service.flag_files import FlagFile
from patchkit.remote.service.servers import ServerProcess
from patchkit.remote.service.settings import Service
from patchkit.remote.sglang.launch_command.command import Command


class ServicePlan(NamedTuple):
    """`is_named` is false for a service that is here only because it has deployed flags."""

    service: Service
    is_named: bool
    file: FlagFile
    old_flags: list[str]
    new_flags: list[str]
    old_text: str | None
    new_text: str | None
    running: list[ServerProcess]
    # What it will run afterwards, as far as that can be told.
    commands: list[Command]
    # It has not been seen to come up with what is deployed now.
    is_behind: bool
    restarts: bool

    @property
    def changes_flags(self) -> bool:
        return self.old_text != self.new_text


def flags_after_push(state: PackageState, services: Sequence[Service]) -> dict[str, list[str]]:
    """By `Service.key`. A service that the push does not name keeps the flags that it has."""
    last = state.current or state.wiped
    kept = {key: flags for key, flags in (last["flags"] if last else {}).items() if _exists(key)}
    flags = {**kept, **{service.key: list(service.flags) for service in services}}
    return {key: value for key, value in flags.items() if value}


def plan_services(
    state: PackageState, flags: Mapping[str, list[str]], request: DeployRequest, files_change: bool
) -> list[ServicePlan]:
    install, last = state.install, state.current or state.wiped
    named = {service.key: service for service in request.services}
    plans = []
    for key in dict.fromkeys([*named, *flags, *(last["flags"] if last else ())]):
        file = FlagFile.of(install, key)
        service = named.get(key) or Service(unit=file.unit)
        is_there = key in named or _exists(key)
        is_known = key in named or bool(is_there and file.unit)
        new_flags = flags.get(key, []) if is_there else []
        old_text, new_text = file.text(), file.text_for(new_flags)
        commands = service.commands_with(install, new_flags) if is_known else []
        running = service.servers(install) if is_known else []
        is_behind = key in named and _is_behind(state, service, running, file.flags())
        is_due = files_change or old_text != new_text or is_behind
        restarts = key in named and (is_due if request.restart is None else request.restart)
        plans.append(
            ServicePlan(
                service=service,
                is_named=key in named,
                file=file,
                old_flags=file.flags(),
                new_flags=new_flags,
                old_text=old_text,
                new_text=new_text,
                running=running,
                commands=commands or [Command(tuple(new_flags))] * bool(new_flags),
                is_behind=is_behind,
                restarts=restarts,
            )
        )
    return plans


def _is_behind(
    state: PackageState, service: Service, running: list[ServerProcess], flags: list[str]
) -> bool:
    changed = deployment_status.last_change(state.install)
    # All of them: with a `restart` command, a server that was started by hand may be among them.
    if running and all(s.started < changed or not s.started_with(flags) for s in running):
        return True
    if (since := state.store.unchecked_since()) is None:
        return False
    # The last restart failed or was cut short. A server that has started since may be one more
    # turn of a crash loop, and no live test has seen it.
    if service.live_check or all(server.started < since for server in running):
        return True
    health = service.health_of(running)
    return health is not None and client.try_health(health, min(60, service.timeout)) is not None


def _exists(key: str) -> bool:
    """Whether the service still exists: a unit may have been removed since it was given flags."""
    try:
        return not key.endswith(".service") or bool(systemd.show(key))
    except BadInput:
        return False
