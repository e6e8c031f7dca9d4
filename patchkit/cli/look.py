"""grep, show and doctor."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

import click

from patchkit.cli.common import (
    complete_hosts,
    count,
    echo_table,
    emit_json,
    example,
    json_option,
    pass_workspace,
)
from patchkit.errors import CheckFailed
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.workflows.doctor.workflow import Examination

on_option = click.option(
    "--on", metavar="HOST", shell_complete=complete_hosts, help="Read what HOST has installed."
)


@click.command(epilog=example("patchkit grep is_dflash srt/managers --on ct129"))
@click.argument("pattern")
@click.argument("paths", nargs=-1)
@click.option("--fixed-strings", "-F", is_flag=True, help="PATTERN is plain text.")
@click.option("--ignore-case", "-i", is_flag=True, help="Match either letter case.")
@on_option
@json_option
@pass_workspace
def grep(
    workspace: Workspace,
    pattern: str,
    paths: tuple[str, ...],
    fixed_strings: bool,
    ignore_case: bool,
    on: str | None,
    as_json: bool,
) -> None:
    """Search the package for a Python regular expression.

    PATHS are files, folders or globs. The exit status is 1 if nothing matches.
    """
    from patchkit.workflows.look import grep

    pattern = ("(?i)" if ignore_case else "") + (re.escape(pattern) if fixed_strings else pattern)
    lines = grep(workspace, pattern, paths, on)
    if as_json:
        emit_json(lines)
    else:
        for line in lines:
            _echo_source(f"{line.path}:{line.line}:{line.text}")
    sys.exit(0 if lines else 1)


@click.command(
    epilog=example(
        "patchkit show ServerArgs.check_server_args", "patchkit show srt/server_args.py:10-20"
    )
)
@click.argument("what", metavar="PATH[:A-B]|SYMBOL")
@on_option
@json_option
@pass_workspace
def show(workspace: Workspace, what: str, on: str | None, as_json: bool) -> None:
    """Print a file, some of its lines, or a definition."""
    from patchkit.workflows.look import show

    lines = show(workspace, what, on)
    if as_json:
        emit_json(lines)
        return
    for previous, line in zip([None, *lines], lines, strict=False):
        if previous is None or (previous.path, previous.line + 1) != (line.path, line.line):
            _echo_source(("\n" if previous else "") + line.path)
        _echo_source(f"{line.line:6}  {line.text}".rstrip())


def _echo_source(text: str) -> None:
    """Print a file's text without its terminal control characters."""
    click.echo(re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text))


@click.command(epilog=example("patchkit doctor ct129 ct200"))
@click.argument("hosts", nargs=-1, required=True, shell_complete=complete_hosts)
@json_option
@pass_workspace
def doctor(workspace: Workspace, hosts: tuple[str, ...], as_json: bool) -> None:
    """Compare the environments of HOSTS, and flag their faults."""
    from patchkit.workflows.doctor.workflow import examine

    results = examine(workspace, hosts)
    (emit_json if as_json else _show_examinations)(results)
    for result in results:
        if result.error:
            raise result.error
    if faults := sum(len(result.findings) for result in results):
        raise CheckFailed(f"found {count(faults, 'fault')}", "each is listed above, with its fix.")


def _show_examinations(results: list[Examination]) -> None:
    reached = [result for result in results if result.summary]
    topics = dict.fromkeys(topic for result in reached for topic in result.summary)
    rows = [[topic, *(result.summary.get(topic, "") for result in reached)] for topic in topics]
    if rows:
        rows.sort(key=lambda row: row[0] == "disk")
        echo_table([["", *(result.host for result in reached)], *rows])
    for result in results:
        if result.error:
            click.echo(f"\n{result.host}: not examined: {result.error.message}")
        for finding in result.findings:
            click.echo(f"\n{result.host}: {finding.problem}\n  fix: {finding.fix}")
