"""`patchkit check-args`."""

import re
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from patchkit.cli.common import (
    complete_hosts,
    count,
    emit_json,
    example,
    json_option,
    pass_workspace,
)
from patchkit.remote.redact import printable
from patchkit.remote.sglang.check_args.simulated_card import CARD_MODELS
from patchkit.workspace import Workspace

Report = dict[str, Any]
_CHOSEN_BY_CARD = re.compile(
    r"(speculative_\w+_|prefill_|decode_)?attention_backend|linear_attn_(\w+_)?backend"
    r"|sampling_backend|page_size|mem_fraction_static"
)


@click.command(
    "check-args",
    epilog=example(
        "patchkit check-args -- --model-path Qwen/Qwen3-8B --speculative-algorithm NEXTN",
        "patchkit check-args --on ct200 --unit /etc/systemd/system/sglang.service",
        "patchkit check-args --card a6000 -- --model-path Qwen/Qwen3-32B --tp 2",
    ),
)
@click.argument("flags", nargs=-1)
@click.option(
    "--on",
    metavar="HOST",
    shell_complete=complete_hosts,
    help="Ask the SGLang that this host has installed, not the snapshot.",
)
@click.option(
    "--unit",
    metavar="FILE",
    type=click.Path(path_type=Path, allow_dash=True),
    help="Take the flags and variables from a systemd unit; - is standard input.",
)
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="Set a variable for SGLang.")
@click.option(
    "--python",
    metavar="PATH",
    type=click.Path(path_type=Path),
    help="Run the snapshot in this environment, not in patchkit's own.",
)
@click.option(
    "--card",
    type=click.Choice(list(CARD_MODELS), case_sensitive=False),
    help="Simulate this GPU, as many as --tp says: show its backends and what fits in its memory.",
)
@json_option
@pass_workspace
def check_args(workspace: Workspace, flags: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run SGLang's own checks on the FLAGS after `--`, without loading weights."""
    from patchkit.workflows.check_args import workflow

    report = workflow.check_args(workspace, flags, **options)
    if as_json:
        emit_json({"format": 1, **report})
    else:
        click.echo(printable("\n".join(describe(report))))
    if report["status"] != "accepted":
        raise click.exceptions.Exit(1)


def describe(report: Report) -> Iterator[str]:
    sglang = f"sglang {report['version']}"
    card = report["card"]
    where = f" on {card['count'] or 1} x {card['name']} (simulated)" if card else ""
    yield {
        "accepted": f"accepted: {sglang} takes these flags{where}",
        "refused": f"refused: {sglang} does not start with these flags{where}",
        "undecided": f"undecided: {sglang} could not check all of these flags here",
    }[report["status"]]
    if card and report["resolved"]:
        yield from _backends(report["resolved"])
    if report["memory"]:
        yield from _memory(report["memory"])
    if report["no_estimate"]:
        yield f"memory: no estimate, because {report['no_estimate']}"
    if report["failure"]:
        yield from _failure(report["failure"])
    if report["fix"]:
        yield from _fix(report["fix"])
    yield from (f"warning: {warning}" for warning in report["warnings"])
    for name in report["unread_variables"]:
        yield f"warning: {sglang} never reads {name}; drop it."
    if report["missing_model"]:
        yield (
            f"note: {report['missing_model']} is not on this machine, so a small Llama config "
            "stood in. Use --on HOST, or a --model-path that holds a copy of its config.json."
        )
    elif report["stand_in"]:
        yield "note: a small Llama config stood in for the model. Pass --model-path to check yours."
    if report["without_gpu"]:
        yield from _without_gpu(report["without_gpu"], failed=bool(report["failure"]))


def _backends(resolved: Report) -> Iterator[str]:
    for name, value in resolved.items():
        if value is not None and _CHOSEN_BY_CARD.fullmatch(name):
            yield f"  --{name.replace('_', '-')} {value}"


def _memory(memory: Report) -> Iterator[str]:
    weights = f"{memory['weights_gib']} GiB of weights"
    if memory["error"]:
        yield f"memory (an estimate): with {weights}, each card lacks {memory['lacking_gib']} GiB"
        yield textwrap.indent(memory["error"], "  ")
    else:
        yield f"memory (an estimate): beside {weights}, there is room for {_room(memory)}"
    for remedy in memory["would_help"]:
        yield f"  {shlex.join(remedy['flags'])} would make room for {_room(remedy)}"
    yield from (f"  {note}" for note in memory["notes"])


def _room(sizes: Report) -> str:
    requests = count(sizes["running_requests"], "running request")
    return f"{requests} and {sizes['kv_tokens']:,} KV tokens"


def _failure(failure: Report) -> Iterator[str]:
    yield textwrap.indent(f"{failure['type']}: {failure['message'] or '(no message)'}", "  ")
    if failure["path"]:
        yield f"  at {failure['path']}:{failure['line']}, in {failure['function']}"
        yield textwrap.indent(failure["source"], "    ")
    yield from (f"  when {condition}" for condition in failure["conditions"])
    yield from (f"  {name} = {value}" for name, value in failure["values"].items())


def _fix(fix: Report) -> Iterator[str]:
    edits = [f"add {shlex.join(fix['add'])}"] if fix["add"] else []
    edits += [f"drop {' and '.join(fix['remove'])}"] if fix["remove"] else []
    edits += [f"set {name}={value}" for name, value in fix["env"].items()]
    yield f"fix: {', and '.join(edits)}"
    yield f"  {fix['why']}"
    if then := fix["then"]:
        yield "  With that change SGLang stops again:"
        yield from (textwrap.indent(line, "  ") for line in _failure(then))
    else:
        yield "  With that change SGLang accepts the flags."


def _without_gpu(found: Report, *, failed: bool) -> Iterator[str]:
    if failed and found["failure_depends"]:
        yield "no GPU: the failing check reads the hardware, or a default that follows it."
    elif failed:
        yield "no GPU: the failing check does not itself read the hardware."
    else:
        settings = ", ".join(f"{name}={value}" for name, value in found["settings"].items())
        yield f"no GPU: {count(len(found['questions']), 'line')} that ran asked about the hardware."
        if settings:
            yield f"  These defaults, and the checks on them, may differ on a GPU: {settings}"
    if not failed or found["failure_depends"]:
        yield "  --card NAME simulates a GPU; --on HOST gives the answer for that host's own."
