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
from patchkit.remote.session import Session
from patchkit.remote.site import disk
from patchkit.remote.values import parse


class _Settings(NamedTuple):
    require_gpu_receipt: bool
    protect: bool
    services: tuple[Service, ...]


def inherited(session: Session, state: PackageState, request: DeployRequest) -> DeployRequest:
    """The request with the guards that were left here under other names, and with its services."""
    known, last = _read(state), state.current or state.wiped
    flags = last["flags"] if last else {}
    for name in sorted(known.keys() - set(request.configured)):
        for guard in ("require_gpu_receipt", "protect"):
            if getattr(known[name], guard) and not getattr(request, guard):
                request = request._replace(**{guard: getattr(known[name], guard)})
                if request.configured:
                    session.warn(f"it keeps `{guard}`, with which it was pushed to as {name}")
    names = known.keys() & request.configured if request.configured else known
    services = {service.key: service for name in names for service in known[name].services}
    if not request.configured:
        had = [s._replace(flags=tuple(flags.get(key, ()))) for key, s in services.items()]
    else:  # One whose `flags` were all that it said of its service may have taken them out.
        bare = services.get(Service().key)
        had = [Service()] if bare and bare.key in flags and not bare.restart else []
    return request._replace(services=request.services or tuple(had))


def remember(state: PackageState, request: DeployRequest) -> None:
    """Keep the settings, by the host's name. Several hosts may be units of one environment."""
    if request.dry_run or not request.configured:
        return
    before, keys = _read(state), {service.key for service in request.services}
    services = tuple(service._replace(flags=()) for service in request.services)
    known = {
        other: settings._replace(services=tuple(s for s in settings.services if s.key not in keys))
        for other, settings in before.items()
    }
    for name in request.configured:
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
