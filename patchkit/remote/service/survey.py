"""What `init` asks of a host: the services that run SGLang from this environment."""

from typing import NamedTuple

from patchkit.remote.service import discover, servers
from patchkit.remote.service.settings import Service
from patchkit.remote.session import Session


class Found(NamedTuple):
    unit: str | None  # None for a server that no unit starts.
    health: str | None


def services(session: Session) -> list[Found]:
    install, found = session.install, []
    for unit in discover.units_of(install):
        command = Service(unit=unit).command(install, ())
        found.append(Found(unit, command and command.health))
    return found or [Found(None, s.command.health) for s in servers.running_from(install)[:1]]
