"""push deploys the verified tree. try deploys the tree as it stands, as a scratch deployment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from patchkit.errors import Refused
from patchkit.remote.deploy import operations
from patchkit.remote.deploy.messages import DeployRequest, DeployResult
from patchkit.targets.config import find_host, find_hosts
from patchkit.targets.connection import Connection
from patchkit.targets.host import Host
from patchkit.workflows.deploy.fleet import HostResult, RolloutOptions, roll_out
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.workflows.deploy.offer import Offer


def push(
    workspace: Workspace,
    specs: Sequence[str],
    options: RolloutOptions,
    *,
    skip_launch: bool = False,
) -> list[HostResult]:
    def read_tree() -> Offer:
        from patchkit.workflows.deploy.offer import make_offer

        return make_offer(workspace, skip_launch=skip_launch)

    return _deploy(find_hosts(workspace, specs), read_tree, options)


def try_on(workspace: Workspace, spec: str, options: RolloutOptions) -> list[HostResult]:
    host = find_host(workspace, spec)
    if host.require_gpu_receipt:
        raise Refused(
            f"{host.name} requires a GPU receipt, and `try` deploys without one",
            f"nothing was changed. Save, run `patchkit verify --launch --on {spec}`, and push.",
        )

    def read_tree() -> Offer:
        from patchkit.workflows.deploy.offer import make_scratch_offer

        return make_scratch_offer(workspace)

    return _deploy([host], read_tree, options)


def _deploy(
    hosts: Sequence[Host], read_tree: Callable[[], Offer], options: RolloutOptions
) -> list[HostResult]:
    def deploy(connection: Connection, request: DeployRequest) -> DeployResult:
        if not coming.done():
            connection.call(operations.prepare)
        offer = coming.result()
        needs = connection.call(operations.needs, offer.release)
        contents = {digest: offer.contents[digest] for digest in needs.contents}
        manifest = offer.manifest if needs.manifest else None
        return connection.call(operations.push, offer.release, contents, manifest, request)

    # git loads and the tree is read while ssh logs in. No host changes before that is done.
    with ThreadPoolExecutor(1) as background:
        coming = background.submit(read_tree)
        results = roll_out(hosts, deploy, options)
        coming.result()  # A fault of the tree outranks those of the hosts.
        return results
