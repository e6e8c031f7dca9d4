"""verify --live: run the live tests of a host's series against its running service."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from patchkit.errors import BadInput
from patchkit.files import read_file
from patchkit.remote.deploy import deployment_status
from patchkit.remote.service.live import LiveTest
from patchkit.remote.service.settings import Service
from patchkit.remote.text import decode
from patchkit.series import Series, available, find
from patchkit.targets.config import find_host
from patchkit.targets.connection import connect
from patchkit.workspace import Workspace

LIVE_TEST = "smoke/live.py"


@dataclass(frozen=True)
class LiveReport:
    """`status` is "passed", "failed" or "undecided". `tests` has one entry for each series."""

    host: str
    version: str
    tree: str
    status: str
    passed: bool
    tests: list[dict[str, Any]]


def verify_live(workspace: Workspace, spec: str, timeout: int | None = None) -> LiveReport:
    host = find_host(workspace, spec)
    service = host.service_settings() or Service()
    with connect(host) as connection:
        state = connection.call(deployment_status.status, service)
        deployment = state.deployment
        if deployment is None:
            raise BadInput(f"{host.name} has no deployment to test", f"run `patchkit push {spec}`.")
        tests = tests_named(workspace, deployment["series"])
        if not tests:
            raise BadInput(
                f"this workspace has no live test for what {host.name} runs: "
                f"{', '.join(deployment['series']) or 'no series'}",
                f"a series supplies one as {LIVE_TEST}; see docs/service.md.",
            )
        patient = service._replace(timeout=timeout or service.timeout)
        results = connection.call(deployment_status.run_live_tests, patient, tests)
    statuses = {result.status for result in results}
    status = next((s for s in ("failed", "undecided") if s in statuses), "passed")
    entries = [result._asdict() for result in results]
    return LiveReport(
        host.name, deployment["version"], deployment["tree"], status, status == "passed", entries
    )


def tests_named(workspace: Workspace, names: Iterable[str]) -> list[LiveTest]:
    """The live tests of those of the series that this workspace has."""
    known = available(workspace)
    return tests_of(find(workspace, name) for name in names if name in known)


def tests_of(stack: Iterable[Series]) -> list[LiveTest]:
    return [
        LiveTest(series.name, series.enabled_by, decode(read_file(path).data, "replace"))
        for series in stack
        if (path := series.folder / LIVE_TEST).is_file()
    ]
