"""The job behind `verify --launch`. It emits each rung, and stops at the first that fails."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType

from patchkit.errors import BadInput, CheckFailed, PatchkitError
from patchkit.launch.server import LaunchFailed
from patchkit.launch.smoke import Launch, Setup
from patchkit.remote.jobs import stock_model
from patchkit.remote.jobs.model_paths import locate_model
from patchkit.remote.jobs.rungs import Rung, climbing
from patchkit.remote.jobs.runner import Job
from patchkit.remote.jobs.verify import arguments, imports
from patchkit.remote.jobs.verify.prober import Prober, prober
from patchkit.remote.loading import load_by_location
from patchkit.remote.logs import telling_lines


class _Fell(Exception):
    """A rung failed, and has been reported."""


@dataclass(frozen=True)
class _Test:
    series: str | None
    module: ModuleType
    setup: Setup


def main(job: Job) -> str:
    runtime, request = job.runtime, job.request
    model, draft = (locate_model(f"--{key}", request[key]) for key in ("model", "draft"))
    launch = Launch(runtime, model, draft, job.note)
    job.emit({"device": runtime.device, "device_name": runtime.device_name})
    modules = imports.importable(request["present"])
    try:
        with prober(runtime, request["timeout"]) as probe:
            with _rung(job, "import") as rung:
                job.note("importing the tree ...")
                probe.ask("import", modules)
                tests = [_prepare(job, launch, series) for series in request["smoke"] or [None]]
                outcomes = dict(zip(modules, probe.answer(), strict=True))
                changed, originals = request["changed"], job.folders["originals"]
                imports.judge(rung, outcomes, runtime, changed, originals, request["timeout"])
            for test in tests:
                _launch(job, launch, probe, test)
    except _Fell:
        return "failed"
    return "passed"


def _prepare(job: Job, launch: Launch, series: str | None) -> _Test | Rung:
    """Runs while the tree is imported, so a failure waits for its turn on the ladder."""
    with _catching("smoke", series) as rung:
        module: ModuleType = stock_model
        if series:
            file = job.folders[f"smoke/{series}"] / "smoke.py"
            module = load_by_location(f"smoke_{job.request['smoke'].index(series)}", file)
        return _Test(series, module, module.prepare(launch))
    rung.detail = "could not be prepared"
    return rung


def _launch(job: Job, launch: Launch, probe: Prober, test: _Test | Rung) -> None:
    if isinstance(test, Rung):
        job.emit({"rung": test.to_json()})
        raise _Fell
    setup, timeout = test.setup, job.request["timeout"]
    with ExitStack() as stack:
        with _rung(job, "arguments", test.series) as rung:
            server = stack.enter_context(
                job.runtime.starting_server(
                    setup.model, setup.flags, setup.env, timeout=timeout, tokenizer=setup.tokenizer
                )
            )
            arguments.check(rung, probe, job.runtime, setup)
        stack.callback(lambda: job.emit({"log": server.log()[-200_000:]}))
        with _rung(job, "start", test.series) as rung:
            job.note("starting the server ...")
            server.wait_until_ready()
            if not test.series:
                stock_model.ask_for_tokens(server)
            rung.detail = f"on {job.runtime.device_name}"
        with _rung(job, "smoke", test.series) as rung:
            if not test.series:
                rung.skip("no series has a smoke test")
                return
            job.note(f"running the smoke test of {test.series} ...")
            summary = test.module.smoke(launch, server, setup)
            if not isinstance(summary, str):  # Above all, `return False` must not pass.
                raise CheckFailed(f"smoke() returned {summary!r}, not a line that says what it saw")
            if server.crashed():
                raise LaunchFailed("the server died during the smoke test", server.log())
            rung.detail = summary


@contextmanager
def _rung(job: Job, name: str, series: str | None = None) -> Iterator[Rung]:
    with _catching(name, series) as rung:
        yield rung
    job.emit({"rung": rung.to_json()})
    if rung.failed:
        raise _Fell


@contextmanager
def _catching(name: str, series: str | None) -> Iterator[Rung]:
    with climbing(name, series) as rung:
        try:
            yield rung
        except BadInput:  # The user's mistake, such as --model without --draft: not the tree's.
            raise
        except PatchkitError as error:
            rung.problems.append("\n".join(filter(None, [error.message, error.hint])))
        except Exception:
            rung.problems.append("\n".join(telling_lines(traceback.format_exc(), limit=8)))
