"""`patchkit serve`."""

import json
import shlex
import signal
import sys
from typing import Any

import click

from patchkit.cli.common import complete_series, example, pass_workspace
from patchkit.cli.launch_options import launch_options, take_launch_options
from patchkit.remote.jobs.serve import Serving
from patchkit.remote.redact import printable
from patchkit.workspace import Workspace


@click.command(
    epilog=example(
        "patchkit serve",
        "patchkit serve --on ct200 --model /models/qwen --draft /models/qwen-dflash -- --tp 2",
    )
)
@launch_options
@click.option(
    "--port", type=click.IntRange(1, 65535), help="The local port. Default: 30000, if it is free."
)
@click.option(
    "--series", metavar="NAME", shell_complete=complete_series, help="The series to switch on."
)
@click.option(
    "--no-api-key", is_flag=True, help="Make no API key, so that any local user can use the server."
)
@pass_workspace
def serve(
    workspace: Workspace, port: int | None, series: str | None, no_api_key: bool, **chosen: Any
) -> None:
    """Run the tree as a server on loopback, until Ctrl-C.

    Unsaved edits are included. With no model it serves the series' toy.
    """
    from patchkit.workflows.serve import serve

    options = take_launch_options(chosen)
    try:
        serve(
            workspace,
            options,
            port=port,
            series=series,
            keyed=not no_api_key,
            on_log=lambda line: click.echo(line, err=True),
            on_ready=lambda serving: _announce(serving, options.on),
        )
    except KeyboardInterrupt:
        click.echo("stopped", err=True)
        sys.exit(128 + signal.SIGINT)


def _announce(serving: Serving, host: str | None) -> None:
    url = f"http://127.0.0.1:{serving.port}"
    body: dict[str, Any]
    if serving.has_tokenizer:
        path, messages = "/v1/chat/completions", [{"role": "user", "content": "Hello"}]
        body = {"model": "default", "messages": messages, "max_tokens": 16}
    else:
        path, body = "/generate", {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 8}}
    curl = ["curl", url + path, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    key = serving.made_key or "$API_KEY"
    header = f' -H "Authorization: Bearer {key}"' if serving.has_key else ""
    where = serving.device_name + (f" of {host}" if host else "")
    click.echo(printable(f"serving {serving.model} on {where} at {url}. Ctrl-C stops it. Try:"))
    click.echo(f"  {shlex.join(curl)}{header}")
