"""The two files through which a deployment's flags reach its services.

They are part of the deployed package, so they switch with it, and pip removes them with it.
"""

import ast
import codecs
import pprint
from collections.abc import Mapping, Sequence
from typing import Any

from patchkit.errors import Refused
from patchkit.packages import SGLANG
from patchkit.remote import shipping
from patchkit.remote.service import systemd
from patchkit.remote.service.settings import Service
from patchkit.remote.sglang.launch_command import takeover
from patchkit.remote.site import manifest
from patchkit.remote.site.install import Install

INIT, FLAGS = SGLANG.path("__init__.py"), SGLANG.path("_patchkit_flags.py")
# `git clean` in an editable install removes the module, and leaves this.
_IMPORT = b"""\
try:  # Added by patchkit, for the host's `flags`.
    from sglang import _patchkit_flags
except ImportError:
    pass
"""
_CALL = b"\n\ntake("


def files_for(
    install: Install, flags: Mapping[str, Sequence[str]], services: Sequence[Service], init: bytes
) -> dict[str, bytes]:
    """The files that give these `flags`, which are by `Service.key`, to a tree with this `init`."""
    named, before = {service.key: service for service in services}, _entries(install)
    entries = {}
    for key in sorted(flags, key=lambda key: (not key.endswith(".service"), key)):
        entry = _recognised_by(install, named.get(key), key, before.get(key))
        entries[key] = {**entry, "flags": list(flags[key])}
    call = _CALL + pprint.pformat(entries, sort_dicts=False).encode() + b")\n"
    return {INIT: _with_import(without_hook(init)), FLAGS: shipping.source_of(takeover) + call}


def deployed(install: Install) -> dict[str, list[str]]:
    """The flags that the package holds now, by `Service.key`."""
    return {key: entry["flags"] for key, entry in _entries(install).items()}


def former_keys(install: Install, services: Sequence[Service]) -> dict[str, str]:
    """The keys of deployed flags whose service has got a unit or another port, and its new key."""
    named, found = {service.key for service in services}, {}
    for key, entry in _entries(install).items():
        for service in () if key in named or entry["unit"] else services:
            ports = {service.health_port}
            if service.unit or not service.health_port:
                ports = {own.port for own in service.own_commands(install, entry["flags"]).commands}
            if ports == set(entry["ports"]):
                found[key] = service.key
    return found


def without_hook(init: bytes) -> bytes:
    return init.replace(_IMPORT, b"")


def _entries(install: Install) -> dict[str, dict[str, Any]]:
    if _IMPORT not in (manifest.read(install.root / INIT) or b""):
        return {}
    call = (manifest.read(install.root / FLAGS) or b"").rpartition(_CALL)[2]
    try:
        return dict(ast.literal_eval(f"({call.decode()}"))
    except (SyntaxError, ValueError, TypeError):  # Edited by hand, which shows as drift.
        return {}


def _recognised_by(
    install: Install, service: Service | None, key: str, before: dict[str, Any] | None
) -> dict[str, Any]:
    """How a starting process tells that it is this service's server.

    By its unit; by its own port where systemd does not know it; and a program of the user's own
    also by its name. What only a running server shows is kept from `before`.
    """
    if service is None and before:
        return before
    service = service or Service.of_key(key)
    flags = before["flags"] if before else []
    running = service.servers(install, flags)
    unit = systemd.show(service.key).name if key.endswith(".service") else None
    if unit:
        ports = {s.own(flags).port for s in running if unit not in takeover.control_groups(s.pid)}
    else:
        ports = {command.port for command in service.own_commands(install, flags).commands}
        ports = (ports & {service.health_port}) or ports
    launcher = next((s.command.program[-1] for s in running if not s.command.is_standard), None)
    if before and not running:
        ports, launcher = ports or set(before["ports"]), before["launcher"]
    if not unit and not (ports := set(filter(str.isdigit, ports))):
        ports = {service.health_port or takeover.DEFAULT_PORT}
    return {"unit": unit, "ports": sorted(ports), "launcher": launcher}


def _with_import(init: bytes) -> bytes:
    """The import goes as early as Python allows, so that nothing is loaded twice."""
    try:
        module = ast.parse(init)
    except SyntaxError as error:
        raise Refused(f"{INIT} does not compile: {error}", "nothing was changed.") from error
    mark = codecs.BOM_UTF8 * init.startswith(codecs.BOM_UTF8)
    lines = init[len(mark) :].splitlines(keepends=True)
    # Comments at the top may name the encoding.
    at = next((n for n, line in enumerate(lines) if not line.startswith(b"#")), len(lines))
    for number, node in enumerate(module.body):
        is_docstring = number == 0 and ast.get_docstring(module) is not None
        if is_docstring or (isinstance(node, ast.ImportFrom) and node.module == "__future__"):
            at = node.end_lineno or at
    head = b"".join(lines[:at])
    return mark + head + b"\n" * (head[-1:] not in b"\n") + _IMPORT + b"".join(lines[at:])
