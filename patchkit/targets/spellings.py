"""Recognise a configured host under another spelling, so that it keeps its guards and service."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from patchkit.errors import BadInput
from patchkit.targets.host import Host
from patchkit.targets.target import Ssh

# The settings of ssh that decide which machine answers.
_ROUTE = ("hostname", "port", "proxyjump", "proxycommand")


def recognise(typed: Host, known: Sequence[Host]) -> Host:
    """`typed` with the settings of the one of `known` that is the same environment, if any.

    It is still reached as it was typed, since that may name another user.
    """
    route = _route(typed) if known else None
    same = [
        host
        for host in known
        if _may_share_python(typed, host) and _is_same_machine(typed, route, host)
    ]
    if not same:
        return typed
    if len(same) > 1:
        names = " and ".join(sorted(host.name for host in same))
        raise BadInput(
            f"{typed.name} is configured as {names}", "use one of those names, for its settings."
        )
    host = replace(same[0], name=typed.name, python=typed.python or same[0].python)
    if host.ssh and host.ssh == typed.ssh:
        return host
    as_typed = replace(host, ssh=typed.ssh, ssh_options=(), exec=(), sudo=False, sudo_user=None)
    return replace(as_typed, ssh_executable=host.ssh_executable if typed.ssh else "ssh")


def machine_name(destination: str) -> str:
    """An ssh destination without its user. A port stays, since it may lead to a container."""
    address = urlsplit(destination).netloc if "://" in destination else destination
    return address.rpartition("@")[2].lower().removesuffix(":22").rstrip(".")


def _is_same_machine(typed: Host, route: tuple[str, ...] | None, host: Host) -> bool:
    if not typed.ssh:
        return host.exec == ("env",) and host.python is not None
    name = machine_name(typed.ssh)
    if name == host.name.lower():
        return True
    if route and host.ssh and (other := _route(host)):
        return route == other
    return name == machine_name(host.ssh or "")


def _route(host: Host) -> tuple[str, ...] | None:
    target = host.target
    settings = target.settings() if isinstance(target, Ssh) else {}
    return tuple(settings.get(key, "") for key in _ROUTE) if "hostname" in settings else None


def _may_share_python(typed: Host, host: Host) -> bool:
    if not typed.python or not host.python:
        return True
    ours, theirs = (
        re.sub(r"/bin/python[\d.]*$", "", os.path.normpath(path))
        for path in (typed.python, host.python)
    )
    if not typed.ssh:
        return os.path.realpath(ours) == os.path.realpath(os.path.expanduser(theirs))
    if ours.startswith("~") != theirs.startswith("~"):  # Only the host knows its home folder.
        return ours.endswith(theirs.lstrip("~")) or theirs.endswith(ours.lstrip("~"))
    return ours == theirs
