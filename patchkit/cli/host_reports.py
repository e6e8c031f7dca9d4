"""Print what happened on hosts, and how they stand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from patchkit.cli.common import count, echo_table, emit_json
from patchkit.progress import say
from patchkit.remote.errors import indent
from patchkit.remote.redact import printable

if TYPE_CHECKING:
    from patchkit.workflows.deploy.fleet import HostResult
    from patchkit.workflows.deploy.host_status import Deployment, HostStatus


def echo(text: str) -> None:
    click.echo(printable(text))


def print_results(results: Sequence[HostResult], command: str, as_json: bool) -> None:
    if as_json:
        _emit(results)
    else:
        for result in results:
            if lines := list(_result_lines(result, command, alone=len(results) == 1)):
                echo("\n".join(lines))
        if len(results) > 1:
            rows = [[printable(cell) for cell in _row(result)] for result in results]
            echo_table([["host", "outcome", "runs", "files", "service"], *rows])
    _raise_errors(results)


def print_statuses(statuses: Sequence[HostStatus], as_json: bool) -> None:
    if as_json:
        _emit(statuses)
    else:
        for status in statuses:
            if not status.error:
                echo(f"{status.host}: sglang {status.version} in {status.package}")
                echo(indent(_status_lines(status), limit=200))
    _raise_errors(statuses)


def _emit(items: Sequence[HostResult | HostStatus]) -> None:
    def plain(item: HostResult | HostStatus) -> dict[str, Any]:
        error = item.error
        fields = ("message", "hint", "exit_status")
        return {**vars(item), "error": error and {name: getattr(error, name) for name in fields}}

    emit_json({"hosts": [plain(item) for item in items]})


def _raise_errors(items: Sequence[HostResult | HostStatus]) -> None:
    """Every error is shown, and the first host's decides the exit status."""
    errors = [item.error for item in items if item.error]
    for error in errors[1:]:
        say("error", "red", error.message)
    if errors:
        raise errors[0]


def _result_lines(result: HostResult, command: str, alone: bool) -> Iterator[str]:
    if result.outcome in ("failed", "skipped"):
        return
    runs, files = _runs(result.series), count(len(result.files), "file")
    if result.outcome == "planned":
        yield f"{result.host}: would change {files} in {result.package}, and then has {runs}"
        yield from (f"  {action} {path}" for path, action in result.files.items())
    elif alone and result.outcome == "unchanged":
        nothing = "up to date" if command == "push" else "nothing to roll back"
        yield f"{result.host}: {nothing}; it has {runs}"
    elif alone:
        verb = "deployed" if command == "push" else "rolled back to"
        yield f"{result.host}: {verb} {runs} ({files} changed in {result.package})"
    if result.restart and alone:
        yield f"{result.host}: service {_service(result)}"
    if result.kept:
        yield f"{result.host}: the replaced hand edits are kept in {result.kept}"
    if result.old_servers and not result.restart:
        verb = "would keep" if result.outcome == "planned" else "still running"
        yield f"{result.host}: {verb} the old code until restarted: {_servers(result.old_servers)}"
    elif result.old_servers and result.outcome == "done":
        yield f"{result.host}: others still run the old code: {_servers(result.old_servers)}"


def _row(result: HostResult) -> list[str]:
    if result.outcome in ("failed", "skipped"):
        return [result.host, result.outcome, "-", "-", "-"]
    files = str(len(result.files))
    return [result.host, result.outcome, _runs(result.series), files, _service(result)]


def _service(result: HostResult) -> str:
    if not result.restart:
        return "restart due" if result.old_servers else "-"
    if result.outcome == "planned":
        return "would be restarted"
    return "restarted, and healthy" if result.healthy else "restarted; no health check is set"


def _status_lines(status: HostStatus) -> Iterator[str]:
    if status.locked_by:
        yield f"locked:   a deployment is under way, by {status.locked_by}"
    yield f"deployed: {_deployment(status.deployment) if status.deployment else 'nothing'}"
    for earlier in status.history:
        yield f"before:   {_deployment(earlier)}"
    if status.wiped:
        since = "SGLang was reinstalled since, so push again"
        if status.wiped.version != status.version:
            since = f"it was for SGLang {status.wiped.version}, and the host now has another"
        yield f"wiped:    {_deployment(status.wiped)}; {since}"
    scope = " (an editable install: only deployed files are compared)" if status.editable else ""
    yield f"drift:    {count(len(status.drift), 'file') if status.drift else 'none'}{scope}"
    yield from (f"  {kind}: {path}" for path, kind in status.drift.items())
    if status.unchecked_restart:
        yield "restart:  due; the last one failed or was cut short, so the service may be down"
    elif status.restart_due:
        yield f"restart:  due; older than the files: {_servers(status.old_servers)}"
    else:
        yield "restart:  not due"


def _deployment(deployment: Deployment) -> str:
    return (
        f"{_runs(deployment.series)}, {count(deployment.files, 'file')}, "
        f"tree {deployment.tree[:12]}, at {deployment.when} from {deployment.by}"
    )


def _runs(series: Sequence[str]) -> str:
    return ", ".join(series) or "the original"


def _servers(servers: Sequence[dict[str, Any]]) -> str:
    return ", ".join(f"process {server['pid']} (port {server['port']})" for server in servers)
