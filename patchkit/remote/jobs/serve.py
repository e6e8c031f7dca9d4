"""The job behind `patchkit serve`: run one server, and pass on its log until it is stopped."""

import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from patchkit.launch.smoke import Setup
from patchkit.remote.jobs import stock_model
from patchkit.remote.jobs.runner import Job
from patchkit.remote.loading import load_by_location
from patchkit.remote.sglang.flags import ALGORITHM
from patchkit.remote.sglang.launch_command.command import Command
from patchkit.remote.sglang.server import LaunchFailed, RunningServer


class ServeRequest(NamedTuple):
    model: str | None
    draft: str | None
    enabled_by: list[str]  # The flags that switch the series on.
    port: int | None  # None is any free one.
    keyed: bool = True


class Serving(NamedTuple):
    port: int
    model: str
    device_name: str
    has_tokenizer: bool
    has_key: bool
    made_key: str | None  # The key, if the user gave none.


ServeJob = Job[Serving | str]
"""A string is whole lines of the log. An empty one comes every second."""


def run_server(job: ServeJob, request: ServeRequest) -> None:
    runtime, launch = job.runtime, job.launch(request.model, request.draft, "serve")
    model, draft = launch.model, launch.draft
    if model and not is_generated(model):
        flags = ["--speculative-draft-model-path", draft] if draft else []
        if draft and Command(runtime.user_flags).value_of(ALGORITHM) is None:
            flags += request.enabled_by
        setup = Setup(model, flags, tokenizer=True, warmup=runtime.device != "cpu")
        runtime = replace(runtime, small_pools=False)
    else:
        smoke = job.folders.get("smoke")
        series = load_by_location("series_smoke", smoke / "smoke.py") if smoke else stock_model
        setup = series.prepare(launch)
    folder = Path(setup.model)
    tokenizer = any(folder.glob("*tokenizer*")) or not folder.is_dir()
    # This server is the user's own, so it gets all their flags, whether or not it speculates.
    with replace(runtime, user_flags=()).starting_server(
        setup.model,
        [*setup.flags, *runtime.user_flags],
        setup.env,
        tokenizer=tokenizer,
        warmup=setup.warmup,
        port=request.port,
        keyed=request.keyed,
    ) as server:
        keys = bool(server.api_key), server.api_key if server.made_key else None
        serving = Serving(server.port, str(setup.model), runtime.device_name, tokenizer, *keys)
        _follow(job, server, serving)


def is_generated(model: str) -> bool:
    """Whether it names one of a series' own models, such as toy:hybrid."""
    return ":" in model and "/" not in model


def _follow(job: ServeJob, server: RunningServer, serving: Serving) -> None:
    offset, announced, last = 0, False, time.monotonic()
    while True:
        alive, is_ready = server.alive(), not announced and server.is_ready()
        new = server.log_from(offset)
        if alive:  # A secret cannot be masked in half a line.
            new = new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
        if new or time.monotonic() - last > 1:
            job.emit(server.masked(new))
            offset, last = offset + len(new), time.monotonic()
        if not alive:
            what = "the server exited" + ("" if announced else " while starting")
            raise LaunchFailed(what, server.log()[-200_000:])
        if is_ready:
            job.emit(serving)
            announced = True
        time.sleep(0.1)
