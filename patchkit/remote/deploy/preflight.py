"""What a deployment checks before it writes anything."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from patchkit.errors import BadInput, Refused
from patchkit.remote.deploy import import_check, plan
from patchkit.remote.deploy.flag_switch import FlagChange, flags_between
from patchkit.remote.deploy.messages import DeployRequest
from patchkit.remote.deploy.service_plan import ServicePlan
from patchkit.remote.deploy.transaction import DeploymentPlan
from patchkit.remote.errors import indent
from patchkit.remote.service import client, discover, servers, systemd
from patchkit.remote.service.flag_files import VARIABLE
from patchkit.remote.service.settings import ServiceStart
from patchkit.remote.session import Session
from patchkit.remote.sglang.launch_command.command import flag_groups, flag_values
from patchkit.remote.sglang.launch_command.shell import is_uncertain
from patchkit.remote.sglang.probe import NO_VALUE

_HEALTH_TIMEOUT = 10
Rejection = Callable[[Sequence[str]], bool]
"""Whether the incoming tree rejects a flag, given as its name and values."""


class CheckedTree(NamedTuple):
    flag_changes: list[FlagChange]
    seconds: dict[str, float]


def check_service(session: Session, planned: DeploymentPlan, each: ServicePlan) -> None:
    """Check that the service would run this package with these flags, even if nothing changes."""
    install, service = session.install, each.service
    startup = service.startup(each.new_flags)
    running = [server.command for server in each.running]
    # A script is read as if every line ran, so only the running process can confirm its shadow.
    certain = startup.commands if not startup.scripts else []
    for command in certain or running:
        may_recur = not startup.commands or any(c.shadow for c in startup.commands)
        if command.shadow and command.shadow != install.package and may_recur:
            raise Refused(
                f"its service imports {command.shadow}, which shadows {install.package}",
                "nothing was changed. Take that folder out of the service's PYTHONPATH or "
                "working directory, and restart the service.",
            )
    for command in (*startup.commands, *running):
        package = discover.package_imported_by(command, install)
        if package and package != install.package:
            where = command.shadow or command.python
            session.warn(f"its service runs {where}, which is another environment")
    if each.new_flags:
        _require_flags_passed_on(session, each, startup)
    incoming = planned.history.last
    for series, enabling in incoming["enabled_by"].items() if incoming else ():
        if each.commands and not any(command.switches_on(enabling) for command in each.commands):
            session.warn(
                f"{series} is installed, but the service does not use it: add {enabling} to the "
                "host's `flags`"
            )
    if each.restarts and service.unit and systemd.show(service.unit).needs_reload:
        session.warn(f"{service.unit} was edited since systemd read it; the restart takes that in")
    if not each.restarts and not each.running and service.unit and not planned.changes:
        session.warn(f"{service.unit} is not running; `push --restart` starts it")


def _require_flags_passed_on(session: Session, each: ServicePlan, startup: ServiceStart) -> None:
    if startup.commands and all(command.has(each.new_flags) for command in startup.commands):
        return
    if any(VARIABLE in script or str(each.file.path) in script for script in startup.scripts):
        return
    problem = f"a wrapper hides the server's command line, so `flags` go in ${VARIABLE}"
    if startup.is_complete:
        raise Refused(
            f"{problem}, and the script does not pass that on",
            f"nothing was changed. First {each.file.instruction()}.",
        )
    if each.changes_flags:
        session.warn(f"{problem}: {each.file.instruction()}")


def try_health(session: Session, each: ServicePlan, *, insist: bool) -> str | None:
    """Ask the health address before the switch, and return what it said.

    One that a running server does not serve would fail the restart, and then the way back too.
    """
    url = each.service.health_of(each.running)
    if not url:
        return None
    failure = client.try_health(url, _HEALTH_TIMEOUT)
    if failure is None:
        return f"{url} answers"
    said = f"{url} does not answer now ({failure.reason})"
    listening = [server for server in each.running if server.is_listening()]
    if insist and failure.is_absent and listening:
        command = listening[0].command
        raise BadInput(
            f"{said}, although the server is up on {command.host} port {command.port}",
            "nothing was changed. Correct the host's `health`, or pass --force.",
        )
    if each.running:
        session.warn(said)
    return said


def check_tree(session: Session, planned: DeploymentPlan, request: DeployRequest) -> CheckedTree:
    """Compile and import the incoming tree, and check every service's flags against it."""
    plan.require_writable(session.site, [change.path for change in planned.changes])
    for each in planned.services:
        folder = next(parent for parent in each.file.path.parents if parent.is_dir())
        if each.changes_flags and not os.access(folder, os.W_OK):
            raise Refused(
                f"{folder} is read-only for this user, so the flags cannot be switched",
                "nothing was changed; connect as root, or set `sudo = true`.",
            )
    began = time.monotonic()
    if not planned.is_rollback:  # A rollback returns to code that has run, and may be urgent.
        import_check.require_compiling(session, planned.changes)
    compiled = time.monotonic()
    own = {server.pid for each in planned.services for server in each.running}
    others = [s for s in servers.running_from(session.install) if s.pid not in own]
    is_rejected = _try_tree(session, planned, request, others)
    seconds = {"compile": compiled - began, "import_check": time.monotonic() - compiled}
    for each in planned.services:
        _require_known_flags(session, each, is_rejected)
        if each.is_named and not planned.is_rollback:
            _require_flags_to_win(session, planned, each, dict(request.env))
    for server in others:
        if unknown := _unknown(server.command.flags, is_rejected):
            session.warn(
                f"the incoming tree does not know these flags of process {server.pid}\n{unknown}\n"
                "  Take them out before its next start."
            )
    changing = [each for each in planned.services if each.changes_flags]
    return CheckedTree([_flag_change(session, each, is_rejected) for each in changing], seconds)


def _try_tree(
    session: Session,
    planned: DeploymentPlan,
    request: DeployRequest,
    others: Sequence[servers.ServerProcess],
) -> Rejection:
    commands = [command for each in planned.services for command in each.commands]
    words = [command.flags for command in (*commands, *(server.command for server in others))]
    for each in planned.services:
        if each.changes_flags:  # These decide what the service has during the switch.
            words += [tuple(each.old_flags), _own_flags(session, each)]
    pairs = (pair for flags in words for pair in flag_values(flags))
    named = (flag_groups(each.new_flags) for each in planned.services if each.is_named)
    bare = [(group[0], NO_VALUE) for groups in named for group in groups if len(group) == 1]
    flags = (*dict.fromkeys((name, "" if is_uncertain(v) else v) for name, v in pairs), *bare)
    env = {**(commands[-1].env if commands else {}), **dict(request.env)}
    # A fleet's hosts were tried already, when all of them were checked.
    key = (tuple(planned.changes), flags)
    if key not in session.tried:
        session.tried[key] = import_check.try_tree(
            session, planned.changes, flags, imports=not planned.is_rollback, env=env
        )
    rejected = session.tried[key]
    if rejected is None:
        session.warn("SGLang's parser does not load, so the service's flags were not checked")
        rejected = _flags_of_series_that_go(planned)
    if lacking := [name for name, value in bare if f"{name} {value}" in rejected]:
        raise Refused(
            f"the host's `flags` give no value for {', '.join(lacking)}",
            "nothing was changed, since the service would not start. Put the value in the next "
            "item of the list.",
        )
    lowered = {entry.lower() for entry in rejected}
    return lambda group: bool({group[0].lower(), " ".join(group[:2]).lower()} & lowered)


def _flags_of_series_that_go(planned: DeploymentPlan) -> list[str]:
    def declared(enabled_by: dict[str, str]) -> set[str]:
        return {" ".join(g[:2]) for text in enabled_by.values() for g in flag_groups(text.split())}

    old, new = planned.state.current, planned.history.last
    return [
        *declared(old["enabled_by"] if old else {}) - declared(new["enabled_by"] if new else {})
    ]


def _require_known_flags(session: Session, each: ServicePlan, is_rejected: Rejection) -> None:
    service = each.service
    if unknown := _unknown(each.new_flags, is_rejected):
        whose = "the host's `flags`" if each.is_named else f"the flags deployed for {service.name}"
        raise Refused(
            f"the incoming tree does not know these of {whose}\n{unknown}",
            "nothing was changed, since the service would not start. Apply the series that has "
            "them, or take them out of `flags` and push to that service's host.",
        )
    if unknown := _unknown([word for c in each.commands for word in c.flags], is_rejected):
        whose = "the service" if each.is_named else service.name
        problem = f"the incoming tree does not know these flags of {whose}\n{unknown}"
        if each.restarts:
            raise Refused(
                problem,
                "nothing was changed, since the service would not start. Take them out of its "
                "command, or stop a server that has them. In the host's `flags` they would come "
                "and go with the files.",
            )
        session.warn(f"{problem}\n  Take them out before its next start.")
    if each.restarts and not each.commands:
        session.warn("could not find the service's flags, so they were not checked")


def _require_flags_to_win(
    session: Session, planned: DeploymentPlan, each: ServicePlan, env: dict[str, str]
) -> None:
    """A script may follow the deployed flags with one of them under another spelling."""
    ours = [name for name, _ in flag_values(each.new_flags)]
    for command in each.commands if ours else ():
        backwards = (name for name, _ in reversed(flag_values(command.flags)))
        if later := list(takewhile(lambda name: name not in ours, backwards)):
            env = {**command.env, **env}
            setting = import_check.settings_of(session, planned.changes, [*ours, *later], env)
            taken = {setting[name] for name in ours if name in setting}
            if winners := [name for name in later if setting.get(name) in taken]:
                raise Refused(
                    f"its script gives {', '.join(winners)} after the host's `flags`, and so "
                    "overrides them",
                    f"nothing was changed. First {each.file.instruction()}.",
                )


def _unknown(flags: Sequence[str], is_rejected: Rejection) -> str:
    """The rejected flags, one a line, with the value where that is what was rejected."""
    groups = filter(is_rejected, flag_groups(flags))
    return indent(dict.fromkeys(" ".join(g[:1] if is_rejected(g[:1]) else g[:2]) for g in groups))


def _own_flags(session: Session, each: ServicePlan) -> tuple[str, ...]:
    """The flags in the service's own command, without those that patchkit deployed."""
    commands = each.service.commands_with(session.install, []) if each.is_named else []
    return tuple(word for command in commands for word in command.flags)


def _flag_change(session: Session, each: ServicePlan, is_rejected: Rejection) -> FlagChange:
    between = flags_between(_own_flags(session, each), each.old_flags, each.new_flags, is_rejected)
    if flag_groups(between) == flag_groups(each.new_flags):
        text = each.new_text
    elif flag_groups(between) == flag_groups(each.old_flags):
        text = each.old_text
    else:
        text = each.file.text_for(between) if each.commands else None
    return FlagChange(str(each.file.path), bool(each.file.unit), each.old_text, text, each.new_text)
