"""The job behind `verify --launch`. It emits each rung, and stops at the first that fails."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import NamedTuple

from patchkit.errors import BadInput, CheckFailed, PatchkitError
from patchkit.launch.smoke import Launch, Setup
from patchkit.remote.jobs import stock_model
from patchkit.remote.jobs.rungs import Rung, timed_rung
from patchkit.remote.jobs.runner import Job
from patchkit.remote.jobs.verify import arguments, imports
from patchkit.remote.loading import load_by_location
from patchkit.remote.logs import telling_lines
from patchkit.remote.sglang import probe
from patchkit.remote.sglang.server import LaunchFailed
from patchkit.remote.worker import Worker


class VerifyRequest(NamedTuple):
    changed: list[str]
    present: list[str]  # The changed files that were not deleted.
    smoke: list[str]  # The series that have a smoke test.
    model: str | None
    draft: str | None


class Hardware(NamedTuple):
    device: str
    device_name: str


class ServerLog(NamedTuple):
    text: str


VerifyJob = Job[Rung | Hardware | ServerLog]


class _RungFailed(Exception):
    """Ends the job after a failed rung has been reported."""


def run_checks(job: VerifyJob, request: VerifyRequest) -> None:
    runtime, launch = job.runtime, job.launch(request.model, request.draft, "verify")
    job.emit(Hardware(runtime.device, runtime.device_name))
    modules = probe.modules_of(sorted(request.present))
    names: list[str | None] = [*request.smoke] or [None]
    # One process serves two rungs, so that SGLang is imported once.
    with (
        suppress(_RungFailed),
        probe.probing(runtime.python, runtime.tree, runtime.environ(), runtime.timeout) as prober,
    ):
        with _rung(job, "import") as rung:
            job.note("importing the tree ...")
            failures = prober.call(probe.try_imports, list(modules.values()))
            outcomes = dict(zip(modules, failures, strict=True))
            imports.judge(rung, outcomes, runtime, request.changed, job.folders["originals"])
        for series in names:
            _launch(job, launch, prober, series)


def _launch(job: VerifyJob, launch: Launch, prober: Worker, series: str | None) -> None:
    with _rung(job, "smoke", series, only_if_failed=True) as rung:
        rung.detail = "could not be prepared"
        module: ModuleType = stock_model
        if series:
            module = load_by_location("series_smoke", job.folders[f"smoke/{series}"] / "smoke.py")
        setup: Setup = module.prepare(launch)
    with ExitStack() as stack:
        with _rung(job, "arguments", series) as rung:
            server = stack.enter_context(
                job.runtime.starting_server(
                    setup.model,
                    setup.flags,
                    setup.env,
                    tokenizer=setup.tokenizer,
                    warmup=setup.warmup,
                )
            )
            arguments.check(rung, prober, job.runtime, setup)
        stack.callback(lambda: job.emit(ServerLog(server.log()[-200_000:])))
        with _rung(job, "start", series) as rung:
            job.note("starting the server ...")
            server.wait_until_ready()
            if not series:
                stock_model.ask_for_tokens(server)
            ranks = f", with {launch.ranks} ranks" if launch.ranks > 1 else ""
            rung.detail = f"on {job.runtime.device_name}{ranks}"
        with _rung(job, "smoke", series) as rung:
            if not series:
                rung.skip("no series has a smoke test")
                return
            job.note(f"running the smoke test of {series} ...")
            summary = module.smoke(launch, server, setup)
            if not isinstance(summary, str):  # Above all, `return False` must not pass.
                raise CheckFailed(f"smoke() returned {summary!r}, not a line that says what it saw")
            if server.crashed():
                raise LaunchFailed("the server died during the smoke test", server.log())
            rung.detail = summary


@contextmanager
def _rung(
    job: VerifyJob, name: str, series: str | None = None, *, only_if_failed: bool = False
) -> Iterator[Rung]:
    with timed_rung(name, series) as rung:
        try:
            yield rung
        except BadInput:  # The user's mistake, such as --model without --draft: not the tree's.
            raise
        except PatchkitError as error:
            rung.problems.append("\n".join(filter(None, [error.message, error.hint])))
        except Exception:
            rung.problems.append("\n".join(telling_lines(traceback.format_exc(), limit=8)))
    if rung.failed or not only_if_failed:
        job.emit(rung)
    if rung.failed:
        raise _RungFailed
