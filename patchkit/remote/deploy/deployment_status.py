"""The operation behind `status HOST`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from patchkit.errors import PatchkitError
from patchkit.remote.deploy import lock
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.store import Deployment, read_history
from patchkit.remote.package.install import STATE, Install
from patchkit.remote.service import servers
from patchkit.remote.session import Session


def status(session: Session) -> dict[str, Any]:
    install = session.install
    state = PackageState(install)
    locked_by = lock.holder(install)
    drift = state.drift()
    wiped = state.wiped or (None if state.current else _shadowed_deployment(install))
    old = old_servers(install, edited=drift)
    unchecked = is_unchecked(state)
    return {
        "python": sys.executable,
        "package": str(install.package),
        "version": install.version,
        "editable": install.record is None,
        "deployment": _describe(state.current),
        "history": [_describe(earlier) for earlier in state.history.deployments[-2::-1]],
        "wiped": _describe(wiped),
        "drift": drift,
        "old_servers": old,
        "unchecked_restart": unchecked,
        "restart_due": bool(old) or unchecked,
        "locked_by": locked_by,
    }


def old_servers(
    install: Install, *, edited: Iterable[str] = (), all_of_them: bool = False
) -> list[dict[str, Any]]:
    """The servers that started before the files last changed."""
    changed = read_history(install.state).switched
    paths = [install.package / path for path in edited if path.endswith(".py")]
    if install.dist_info:  # Its time is that of the last `pip install`.
        paths.append(install.dist_info / "INSTALLER")
    for path in paths:
        with suppress(OSError):
            changed = max(changed, path.stat().st_mtime)
    return [
        {"pid": server.pid, "port": server.launch.port}
        for server in servers.running_from(install)
        if all_of_them or server.started < changed
    ]


def is_unchecked(state: PackageState) -> bool:
    """Whether a restart failed or was cut short, and no server has started since."""
    try:
        since = state.store.unchecked.stat().st_mtime
    except FileNotFoundError:
        return False
    return all(server.started < since for server in servers.running_from(state.install))


def _shadowed_deployment(install: Install) -> Deployment | None:
    """One that went into site-packages before an editable install took its place."""
    for folder in sys.path:
        state = Path(folder, STATE).resolve()
        with suppress(OSError, PatchkitError):
            if state != install.state and (deployments := read_history(state).deployments):
                return deployments[-1]
    return None


def _describe(deployment: Deployment | None) -> dict[str, Any] | None:
    if deployment is None:
        return None
    described = {
        k: v for k, v in deployment.items() if k in ("version", "tree", "series", "when", "by")
    }
    return {**described, "files": len(deployment["files"])}
