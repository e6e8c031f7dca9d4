"""push: deploy the verified tree."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from patchkit.hosts.config import find_hosts
from patchkit.hosts.connection import Connection
from patchkit.remote.deploy import operations
from patchkit.workflows.deploy.fleet import HostResult, Options, roll_out
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.workflows.deploy.offer import Offer


def push(
    workspace: Workspace, specs: Sequence[str], options: Options, *, skip_launch: bool = False
) -> list[HostResult]:
    hosts = find_hosts(workspace, specs)

    def read_tree() -> Offer:
        from patchkit.workflows.deploy.offer import make_offer

        return make_offer(workspace, skip_launch=skip_launch)

    def deploy(connection: Connection, agent_options: dict[str, Any]) -> Any:
        if not coming.done():
            connection.call(operations.prepare)
        offer = coming.result()
        needs = connection.call(operations.needs, release=offer.release)
        contents = {digest: offer.contents[digest] for digest in needs["contents"]}
        manifest = offer.manifest if needs["manifest"] else None
        return connection.call(
            operations.push,
            release=offer.release,
            contents=contents,
            manifest=manifest,
            options=agent_options,
        )

    # git loads and the tree is read while ssh logs in. No host changes before that is done.
    with ThreadPoolExecutor(1) as background:
        coming = background.submit(read_tree)
        results = roll_out(hosts, deploy, options)
        coming.result()  # A fault of the tree outranks those of the hosts.
        return results
