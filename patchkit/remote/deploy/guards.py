"""A host remembers the settings that it was last pushed to with.

So it keeps its guards and its service when it is named another way, or from a folder that has no
patchkit.toml.
"""

from pathlib import Path
from typing import NamedTuple

from patchkit.remote.deploy.messages import DeployRequest
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.store import encode, read_document
from patchkit.remote.service.settings import Service
from patchkit.remote.site import disk
from patchkit.remote.values import parse


class _Settings(NamedTuple):
    require_gpu_receipt: bool
    protect: bool
    services: tuple[Service, ...]


def inherited(state: PackageState, name: str, request: DeployRequest) -> DeployRequest:
    """The request of a host that is not configured, with what configured ones have left here."""
    last = state.current or state.wiped
    flags = last["flags"] if last else {}
    if request.configured:
        # A host whose `flags` were all that it said of its service has now taken them out.
        was = None if request.services or Service().key not in flags else _read(state).get(name)
        had_only_flags = was and [(s.key, s.restart) for s in was.services] == [(Service().key, ())]
        return request._replace(services=(Service(),)) if had_only_flags else request
    known = _read(state).values()
    services = (service for settings in known for service in settings.services)
    return request._replace(
        require_gpu_receipt=any(settings.require_gpu_receipt for settings in known),
        protect=any(settings.protect for settings in known),
        services=tuple(s._replace(flags=tuple(flags.get(s.key, ()))) for s in services),
    )


def remember(state: PackageState, name: str, request: DeployRequest) -> None:
    """Keep the settings of the host `name`. Several hosts may be units of one environment."""
    if request.dry_run or not request.configured:
        return
    before, keys = _read(state), {service.key for service in request.services}
    services = tuple(service._replace(flags=()) for service in request.services)
    known = {
        other: settings._replace(services=tuple(s for s in settings.services if s.key not in keys))
        for other, settings in before.items()
    }
    known[name] = _Settings(request.require_gpu_receipt, request.protect, services)
    if (known := {other: settings for other, settings in known.items() if any(settings)}) != before:
        hosts = {
            other: {**settings._asdict(), "services": [s._asdict() for s in settings.services]}
            for other, settings in known.items()
        }
        # A `restart` command may hold a token.
        disk.write(
            _file(state), encode({"hosts": hosts}), disk.Rights.beside(_file(state)).private()
        )


def _read(state: PackageState) -> dict[str, _Settings]:
    document = read_document(_file(state)) or {"hosts": {}}
    return parse(dict[str, _Settings], document["hosts"])


def _file(state: PackageState) -> Path:
    return state.store.folder / "settings.json"
