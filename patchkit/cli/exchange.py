"""import and export."""

import sys
from pathlib import Path

import click

from patchkit import progress
from patchkit.cli.common import (
    complete_series,
    count,
    emit_json,
    example,
    json_option,
    pass_workspace,
)
from patchkit.files import write_atomically
from patchkit.workspace import Workspace


@click.command(
    "import",
    epilog=example(
        "patchkit import fix.patch --series myfixes",
        "git format-patch -3 --stdout | patchkit import - --series myfixes",
        "patchkit import --update vendor/patches --series vendor",
    ),
)
@click.argument("files", metavar="FILE...", nargs=-1, type=click.Path(allow_dash=True))
@click.option(
    "--series",
    required=True,
    metavar="NAME",
    shell_complete=complete_series,
    help="The series to create or extend.",
)
@click.option("--why", metavar="TEXT", help="The reason. Default: the message or the file's name.")
@click.option(
    "--update", is_flag=True, help="Follow revised patches: add, change, reorder and remove steps."
)
@json_option
@pass_workspace
def import_(
    workspace: Workspace,
    files: tuple[str, ...],
    series: str,
    why: str | None,
    update: bool,
    as_json: bool,
) -> None:
    """Add patches to a series, a step for each.

    FILE is a patch, an mbox, a folder of numbered patches, a quilt `series` file, a folder of
    whole replacement files, or - for standard input. Each patch must fit the snapshot exactly;
    otherwise nothing is added. Only the sglang package is patched.
    """
    from patchkit.workflows.exchange.importing import import_patches

    if not files and sys.stdin.isatty():
        raise click.UsageError("name a FILE, or pipe a patch in.")
    result = import_patches(
        workspace, files or ["-"], series, why=why and why.strip(), update=update
    )
    if as_json:
        return emit_json(result)
    for patch in result.patches:
        source = click.format_filename(patch.source)
        if patch.step:
            files_changed = count(len(patch.files), "file")
            click.echo(f"{series}: {patch.outcome} {patch.step} ({files_changed})")
        else:
            click.echo(f"left out {source}: it touches nothing in the package")
        for path in patch.left_out:
            click.echo(f"  left out, outside the package: {click.format_filename(path)}")
        for note in patch.notes:
            progress.warn(f"{source}: {note}")
    for step in result.removed:
        click.echo(f"{series}: removed {step}")
    return click.echo(f"next: patchkit apply {' '.join(result.stack)}")


@click.command(
    epilog=example(
        "patchkit export myfixes > myfixes.diff",
        "patchkit export myfixes --numbered -o outgoing",
        "patchkit export ddtree --wheel -o dist",
    )
)
@click.argument("series", nargs=-1, shell_complete=complete_series)
@click.option("--numbered", is_flag=True, help="A patch for each step, for `git am`.")
@click.option("--wheel", is_flag=True, help="A wheel of the patched package.")
@click.option(
    "--layout",
    type=click.Choice(["upstream", "package"]),
    help="Paths start with python/sglang/ (upstream, the default) or with sglang/ (package).",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="The diff's file, or the folder for patches or the wheel. "
    "Default: standard output, and dist/ for a wheel.",
)
@json_option
@pass_workspace
def export(
    workspace: Workspace,
    series: tuple[str, ...],
    numbered: bool,
    wheel: bool,
    layout: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Write series as a diff, as numbered patches or as a wheel.

    Without SERIES, those that are applied. The result is for the snapshot's release.
    """
    from patchkit.workflows.exchange import exporting

    output = None if str(output) == "-" and not wheel else output
    if wheel and (numbered or layout):
        raise click.UsageError("--wheel goes with neither --numbered nor --layout.")
    if as_json and not (wheel or output):
        raise click.UsageError("--json lists the files written, so it needs -o.")
    if output and output.exists() and output.is_dir() != (wheel or numbered):
        kind = "folder" if wheel or numbered else "file"
        raise click.UsageError(f"-o needs a {kind} here, and {output} is not one.")
    if wheel:
        from patchkit.workflows.exchange.wheel_export import export_wheel

        written = [export_wheel(workspace, series, output or workspace.root / "dist")]
    elif numbered:
        mails = exporting.numbered(workspace, series, layout or "upstream")
        if output is None:
            return click.echo(b"".join(mails.values()), nl=False)
        written = exporting.write_numbered(output, mails)
    else:
        diff = exporting.one_diff(workspace, series, layout or "upstream")
        if output is None:
            return click.echo(diff, nl=False)
        if output.exists() and not output.is_file():  # Such as /dev/stdout.
            output.write_bytes(diff)
        else:
            write_atomically(output.resolve(), diff)
        written = [output]
    return emit_json({"files": written}) if as_json else click.echo("\n".join(map(str, written)))
