"""What a deployment checks before it writes anything."""

from __future__ import annotations

import time
from collections.abc import Mapping

from patchkit.errors import Refused
from patchkit.remote.deploy import flags, import_check, plan
from patchkit.remote.deploy.transaction import Plan
from patchkit.remote.errors import indent
from patchkit.remote.service import servers
from patchkit.remote.service.control import Service
from patchkit.remote.session import Session


def flags_in_use(
    session: Session, service: Service | None, enabled_by: Mapping[str, str]
) -> list[flags.Flag]:
    """The service's flags. Warns of an incoming series that they do not switch on."""
    if service:
        launches = service.launches(session)
    else:
        launches = [server.launch for server in servers.running_from(session.install)]
    in_use = flags.flags_of(launches)
    for series, enabling in enabled_by.items():
        if in_use and not flags.uses(in_use, enabling):
            session.warn(f"{series} is installed, but the service does not use it: add {enabling}")
    return in_use


def check(session: Session, planned: Plan, in_use: list[flags.Flag]) -> dict[str, float]:
    """Everything that can be known before the switch. Returns the seconds that it took."""
    changes = planned.changes
    # A rollback returns to code that has run, and may be urgent.
    imports = not planned.is_rollback
    plan.require_writable(session.install, [change.path for change in changes])
    lost = flags.dropped(planned.state, changes, in_use)
    began = time.monotonic()
    if imports:
        import_check.require_compiling(session, changes)
    compiled = time.monotonic()
    # A fleet's hosts were tried already, when all of them were checked.
    key = (tuple(changes), tuple(in_use))
    if key not in session.passed and not (lost and planned.service):
        checked = in_use if planned.service else []
        lost += (
            import_check.try_tree(
                session, changes, [(f, v or "") for f, v in checked], imports=imports
            )
            or []
        )
    if lost:
        problem = f"the incoming tree does not know these flags of the service\n{indent(lost)}"
        if planned.service:
            raise Refused(
                problem,
                "nothing was changed, since the service would not start. Take them out of its "
                "command first (then `systemctl daemon-reload`, or stop a server that has them).",
            )
        session.warn(f"{problem}\n  Take them out before its next start.")
    session.passed.add(key)
    if planned.service and not in_use:
        session.warn("could not find the service's flags, so they were not checked")
    return {"compile": compiled - began, "import_check": time.monotonic() - compiled}
