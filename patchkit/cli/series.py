"""new, save and matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from patchkit.cli.common import (
    complete_series,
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
    from patchkit.workflows.matrix import Cell, Row

_MARKS = {"applied": "+", "not needed": ".", "already upstream": "=", "failed": "X"}


@click.command(epilog=example("patchkit new myfixes", "patchkit new myfixes --codemod rename"))
@click.argument("series", shell_complete=complete_series)
@click.option(
    "--requires",
    metavar="SERIES",
    multiple=True,
    shell_complete=complete_series,
    help="A series that must be applied first.",
)
@click.option("--codemod", metavar="STEP", help="Add a codemod step to fill in, with its test.")
@click.option("--check", is_flag=True, help="Add a structure check to fill in.")
@json_option
@pass_workspace
def new(
    workspace: Workspace,
    series: str,
    requires: tuple[str, ...],
    codemod: str | None,
    check: bool,
    as_json: bool,
) -> None:
    """Start a series, or add a codemod or a check to one."""
    from patchkit.workflows.new import new

    created = new(workspace, series, requires=requires, codemod=codemod, check=check)
    if as_json:
        emit_json(created)
    else:
        for path in created.files:
            click.echo(f"wrote {path.relative_to(workspace.root)}")
        if created.to_apply:
            click.echo(f"next: patchkit apply {' '.join(created.to_apply)}")


@click.command(
    epilog=example(
        'patchkit save --why "Raise the watchdog limit"', "patchkit save --step watchdog"
    )
)
@click.option("--why", "-m", metavar="TEXT", help="Why the step exists. A new step needs it.")
@click.option("--step", metavar="NAME", help="The step to add to, or the new step's name.")
@click.option("--series", shell_complete=complete_series, help="Default: the last one applied.")
@json_option
@pass_workspace
def save(
    workspace: Workspace, why: str | None, step: str | None, series: str | None, as_json: bool
) -> None:
    """Turn the edits in snapshot/tree into a step.

    An edit to a file that the series ships goes back to that file.
    """
    from patchkit.workflows.save import save

    saved = save(workspace, series, step=step, why=why)
    if as_json:
        emit_json(saved)
        return
    for path, source in saved.shipped.items():
        click.echo(f"saved {path} to {source}")
    if saved.step:
        files = count(len(saved.paths) - len(saved.shipped), "file")
        click.echo(f'saved {files} to step "{saved.step}" of {saved.series}')
    elif not saved.shipped:
        click.echo("the series already give these edits, and are now applied")
    for path, reason in saved.left_out.items():
        click.echo(f"left out {path} ({reason})")


@click.command(epilog=example("patchkit matrix ddtree", "patchkit matrix ddtree -r 1.0.1 --launch"))
@click.argument("series", nargs=-1, required=True, shell_complete=complete_series)
@click.option(
    "--release",
    "-r",
    "releases",
    metavar="VERSION",
    multiple=True,
    help="A version or a SOURCE to try. Default: every release from the oldest tested one.",
)
@click.option("--launch", is_flag=True, help="Also start a server on each release.")
@json_option
@pass_workspace
def matrix(
    workspace: Workspace,
    series: tuple[str, ...],
    releases: tuple[str, ...],
    launch: bool,
    as_json: bool,
) -> None:
    """Show which SGLang releases SERIES fits."""
    from patchkit.workflows.matrix import matrix

    rows = matrix(workspace, series, releases, launch=launch)
    (emit_json if as_json else _show_matrix)(rows)
    if failed := [row.release for row in rows if not row.passed]:
        raise CheckFailed(
            f"{' '.join(series)} fails on {', '.join(failed)}",
            "`patchkit upgrade --to pypi:VERSION` carries the applied series to a release.",
        )


def _show_matrix(rows: list[Row]) -> None:
    """One line a step and one column a release. A letter stands for each of a step's variants."""
    tried = [row for row in rows if row.steps or row.rungs]
    lines = [["", *(str(number) for number in range(1, len(tried) + 1)), ""]]
    for cells in zip(*(row.steps for row in tried), strict=True):
        names = dict.fromkeys(cell.variant for cell in cells if cell.variant)
        letters = {name: chr(ord("a") + index) for index, name in enumerate(names)}
        legend = " ".join(f"{letter}={name}" for name, letter in letters.items())
        marks = (_mark(cell, letters) for cell in cells)
        lines.append([f"{cells[0].series}: {cells[0].step}", *marks, legend])
    if len(lines) > 1:
        echo_table(lines)
        click.echo("\n+ fits   a letter: fits, by that variant   . not needed   ", nl=False)
        click.echo("= already upstream   X fails\n")
    numbers = {row.release: str(number) for number, row in enumerate(tried, 1)}
    echo_table([[numbers.get(row.release, ""), row.release, _verdict(row)] for row in rows])
    for row in rows:
        causes = [f"{cell.step}: {cell.cause}" for cell in row.steps if cell.cause]
        causes += [f"{rung.name}: {problem}" for rung in row.rungs for problem in rung.problems]
        if causes := causes + ([row.error] if row.error else []):
            click.echo(f"\n{row.release}")
            click.echo("\n".join("  " + cause.replace("\n", "\n    ") for cause in causes))


def _mark(cell: Cell, letters: dict[str, str]) -> str:
    return (
        letters[cell.variant]
        if cell.variant and cell.outcome == "applied"
        else _MARKS[cell.outcome]
    )


def _verdict(row: Row) -> str:
    if row.passed:
        passed = dict.fromkeys(rung.name for rung in row.rungs if rung.status == "passed")
        return f"passes {', '.join(passed)}"
    if failed := [rung.name for rung in row.rungs if rung.failed]:
        return f"FAILS {failed[0]}"
    return "FAILS: not tried" if row.error else "FAILS: does not fit"
