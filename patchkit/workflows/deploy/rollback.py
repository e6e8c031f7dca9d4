"""rollback: go back one deployment, or to what was installed. It needs no snapshot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from patchkit.hosts.config import find_hosts
from patchkit.hosts.connection import Connection
from patchkit.remote.deploy import operations
from patchkit.workflows.deploy.fleet import HostResult, Options, roll_out
from patchkit.workspace import Workspace


def rollback(
    workspace: Workspace, specs: Sequence[str], options: Options, *, original: bool = False
) -> list[HostResult]:
    def go_back(connection: Connection, agent_options: dict[str, Any]) -> Any:
        return connection.call(operations.rollback, original=original, options=agent_options)

    return roll_out(find_hosts(workspace, specs), go_back, options)
