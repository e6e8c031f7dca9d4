"""Checks, and running them in order of importance: past failures, and within a time limit."""

from __future__ import annotations

import math
import os
import shlex
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Status = Literal["not run", "running", "passed", "slow", "failed"]
Command = Sequence[str | Path]
_GRACE = 10


class Failed(Exception):
    """The check ran and did not show what it should."""


class TooSlow(Exception):
    """The results were right, but missed a speed target."""


class NotRun(Exception):
    """The check came to no result, through no fault of what it tests."""


@dataclass(eq=False)
class Check:
    name: str
    stage: int  # 0 for preparation.
    run: Callable[[RunningCheck], str]  # Returns what it saw, or raises.
    needs: Sequence[Check] = ()  # These must have passed.
    after: Sequence[Check] = ()  # These must have ended, if they are part of the run.
    limit: float = math.inf  # Seconds, so that one hang cannot use up a timed run.
    status: Status = "not run"
    detail: str = ""
    seconds: float = 0
    ended: threading.Event = field(default_factory=threading.Event)


def with_needs(chosen: Sequence[Check], every: Sequence[Check]) -> list[Check]:
    """The chosen checks and all that they need. `every` lists a check after its needs."""
    wanted = set(chosen)
    for check in reversed(every):
        if check in wanted:
            wanted.update(check.needs)
    return [check for check in every if check in wanted]


class CheckRunner:
    """Runs `jobs` checks at a time, starting them in the order given."""

    def __init__(
        self, checks: Sequence[Check], logs: Path, on_change: Callable[[Check], object]
    ) -> None:
        self.checks, self.logs, self._on_change = checks, logs, on_change
        self.deadline = math.inf

    def stop(self) -> None:
        self.deadline = 0

    def execute(self, jobs: int, seconds: float = math.inf) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(self._attempt, self.checks))

    def _wait_for(self, checks: Sequence[Check]) -> None:
        for check in checks:
            if check in self.checks:
                check.ended.wait()
        if time.monotonic() > self.deadline:
            raise NotRun("the run ended first")

    def _attempt(self, check: Check) -> None:
        started = math.inf
        try:
            self._wait_for([*check.needs, *check.after])
            if lacking := [need.name for need in check.needs if need.status != "passed"]:
                raise NotRun(f"it needs {', '.join(lacking)}")
            check.status, started = "running", time.monotonic()
            self._on_change(check)
            check.detail, check.status = check.run(RunningCheck(self, check)), "passed"
        except NotRun as reason:
            check.detail, check.status = str(reason), "not run"
        except TooSlow as miss:
            check.detail, check.status = str(miss), "slow"
        except Failed as failure:
            check.detail, check.status = str(failure), "failed"
        except Exception:  # A fault in one check must not cost the others their turn on the GPU.
            check.detail, check.status = traceback.format_exc(limit=-3), "failed"
        check.seconds = max(0, time.monotonic() - started)
        check.ended.set()
        self._on_change(check)


class RunningCheck:
    """What a running check works with: its log, and commands that stop when time is up."""

    def __init__(self, run: CheckRunner, check: Check) -> None:
        self._run, self._check, self._started = run, check, time.monotonic()
        self.log = run.logs / f"{check.name}.log"

    @contextmanager
    def start(
        self, command: Command, env: Mapping[str, str], cwd: Path, stdout: Path | None = None
    ) -> Iterator[subprocess.Popen[bytes]]:
        with self.log.open("a") as log, (stdout or self.log).open("a") as output:
            print(f"$ {shlex.join(map(str, command))}", file=log, flush=True)
            process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(_GRACE)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def finish(self, process: subprocess.Popen[bytes]) -> int:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.2)
            now = time.monotonic()
            if now > self._run.deadline:
                raise NotRun("it was stopped when the run ended")
            if self._run.deadline < math.inf and now - self._started > self._check.limit:
                raise self.failure(f"it was stopped after {self._check.limit:g} s")

    def failure(self, what: str) -> Failed:
        lines = self.log.read_text(errors="replace").strip().splitlines()[-40:]
        return Failed("\n".join([what, *(line[:300] for line in lines)]))
