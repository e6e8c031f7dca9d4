"""`patchkit verify`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from patchkit.cli.common import (
    complete_hosts,
    count,
    emit_json,
    example,
    json_option,
    pass_workspace,
)

if TYPE_CHECKING:
    from patchkit.remote.jobs.rungs import Rung
    from patchkit.workflows.verify import Report
    from patchkit.workspace import Workspace

_MARKS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}
_MOST_PROBLEMS = 30


@click.command(
    epilog=example(
        "patchkit verify",
        "patchkit verify --launch",
        "patchkit verify --launch --on ct200 --gpu 0,1 -- --tp 2",
    )
)
@click.option("--launch", is_flag=True, help="Also import the tree and test a real server.")
@click.option(
    "--on",
    metavar="HOST",
    shell_complete=complete_hosts,
    help="Launch a staged copy with this host's environment and GPU.",
)
@click.option("--gpu", metavar="ID,ID", help="The GPUs to use. Default: those with most room.")
@click.option("--python", metavar="PATH", help="Launch with this venv or Python.")
@click.option("--model", metavar="PATH", help="A target model, in place of the generated one.")
@click.option("--draft", metavar="PATH", help="Its drafter.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    metavar="SECONDS",
    help="For the imports, the start and each request. Default: 900.",
)
@click.argument("flags", nargs=-1, metavar="[-- SERVER_FLAGS...]")
@json_option
@pass_workspace
def verify(workspace: Workspace, launch: bool, as_json: bool, **chosen: Any) -> None:
    """Check the tree, rung by rung, and write a receipt if it passes."""
    import os
    from pathlib import Path

    from patchkit.errors import BadInput
    from patchkit.workflows.verify import workflow
    from patchkit.workflows.verify.options import LaunchOptions

    chosen = {name: value for name, value in chosen.items() if value not in (None, ())}
    if empty := [name for name, value in chosen.items() if value == ""]:
        raise BadInput(f"--{empty[0]} is empty", "give it a value, or leave it out.")
    if chosen and not launch:
        what = next((f"--{name}" for name in chosen if name != "flags"), "a server flag")
        raise BadInput(f"{what} applies only to a launch", "add --launch.")
    if "python" in chosen:
        chosen["python"] = Path(os.path.expanduser(chosen["python"]))
    report = workflow.verify(workspace, launch, LaunchOptions(**chosen), None if as_json else show)
    if as_json:
        emit_json(report)
    _conclude(report, quiet=as_json)


def show(rung: Rung) -> None:
    detail = ": ".join(filter(None, [rung.series if rung.name == "smoke" else "", rung.detail]))
    took = f" ({rung.seconds:.0f} s)" if rung.seconds >= 1 else ""
    click.echo(f"{rung.name:<10} {_MARKS[rung.status]:<7} {detail}{took}".rstrip())
    shown = rung.problems[:_MOST_PROBLEMS]
    if more := len(rung.problems) - len(shown):
        shown.append(f"and {more} more, which --json lists")
    for text in [*shown, *(f"note: {note}" for note in rung.notes)]:
        click.echo("  " + text.replace("\n", "\n  "))


def _conclude(report: Report, quiet: bool) -> None:
    from patchkit.errors import CheckFailed
    from patchkit.progress import warn

    what = " + ".join([f"sglang {report.version}", *report.series])
    if report.device:
        what += f" on {report.device_name}" + (f" of {report.host}" if report.host else "")
    if failed := next((rung for rung in report.rungs if rung.failed), None):
        log = f" The server's log is {report.log}." if report.log else ""
        raise CheckFailed(
            f"{what} failed at the {failed.name} rung", f"no receipt was written.{log}"
        )
    if report.unsaved:
        files = count(len(report.unsaved), "file")
        warn(f"no receipt: the tree has unsaved edits in {files}. `patchkit save` keeps them.")
    if not quiet:
        click.echo(f"passed: {what}" + ("" if report.device else ", without a launch"))
