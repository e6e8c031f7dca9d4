"""push: deploy the verified tree."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from patchkit.config import find_hosts
from patchkit.fleet import HostResult, Options, roll_out
from patchkit.hosts.channel import Channel
from patchkit.hosts.connection import Connection
from patchkit.workspace import Workspace


def push(
    workspace: Workspace, specs: Sequence[str], options: Options, *, skip_launch: bool = False
) -> list[HostResult]:
    hosts = find_hosts(workspace, specs)
    with closing(Channel(hosts[0])) as dial:
        # Imported only now, so that ssh logs in while git loads and the tree is read.
        from patchkit.offer import make_offer

        offer = make_offer(workspace, skip_launch=skip_launch)

        def deploy(connection: Connection, agent_options: dict[str, Any]) -> Any:
            needs = connection.call("deploy.needs", release=offer.release)
            with connection.checking("request"):
                contents = {digest: offer.contents[digest] for digest in needs["contents"]}
                manifest = offer.manifest if needs["manifest"] else None
            return connection.call(
                "deploy.push",
                release=offer.release,
                contents=contents,
                manifest=manifest,
                options=agent_options,
            )

        return roll_out(hosts, deploy, options, dial)
