"""rollback and `try --undo`: take a host back. Neither needs a snapshot."""

from __future__ import annotations

from collections.abc import Sequence

from patchkit.remote.deploy import operations
from patchkit.remote.deploy.messages import DeployRequest, DeployResult
from patchkit.targets.config import find_host, find_hosts
from patchkit.targets.connection import Connection
from patchkit.workflows.deploy.fleet import HostResult, RolloutOptions, roll_out
from patchkit.workspace import Workspace


def rollback(
    workspace: Workspace, specs: Sequence[str], options: RolloutOptions, *, original: bool = False
) -> list[HostResult]:
    """One deployment back or, with `original`, to what was installed."""

    def go_back(connection: Connection, request: DeployRequest) -> DeployResult:
        return connection.call(operations.rollback, original, request)

    return roll_out(find_hosts(workspace, specs), go_back, options)


def undo_try(workspace: Workspace, spec: str, options: RolloutOptions) -> list[HostResult]:
    def undo(connection: Connection, request: DeployRequest) -> DeployResult:
        return connection.call(operations.undo_scratch, request)

    return roll_out([find_host(workspace, spec)], undo, options)
