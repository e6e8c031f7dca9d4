"""The report and the archive of logs. Each is replaced whole, so a kill leaves it sound."""

from __future__ import annotations

import threading
import time
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpu_kit.runner.checks import Check

TITLES = ("Preparation", "Stage 1: kernels", "Stage 2: the four commands", "Stage 3: step times")
_LOG_BYTES = 2**20  # Of a longer log, the end is kept.


def verdict(checks: Sequence[Check]) -> tuple[int, str]:
    """The exit status, and a line for people."""
    counts = Counter(check.status for check in checks)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    if counts["failed"]:
        return 1, f"FAILED: {tally}"
    if counts["passed"] + counts["slow"] < len(checks):
        return 3, f"INCOMPLETE: {tally}"
    if counts["slow"]:
        return 4, f"RIGHT BUT SLOW: {tally}"
    return 0, f"PASSED: {tally}"


class ReportFiles:
    def __init__(
        self,
        out: Path,
        logs: Path,
        checks: Sequence[Check],
        heading: str,
        closing: str,
    ) -> None:
        self._out, self._logs, self._checks = out, logs, checks
        self._heading, self._closing = heading, closing
        self._started, self._lock = time.monotonic(), threading.Lock()

    def text(self) -> str:
        elapsed = time.monotonic() - self._started
        parts = [self._heading, f"**{verdict(self._checks)[1]}**, after {elapsed:.0f} s."]
        for stage, title in enumerate(TITLES):
            if checks := [check for check in self._checks if check.stage == stage]:
                parts += [f"## {title}", "\n".join(map(_entry, checks))]
        return "\n\n".join([*parts, self._closing]) + "\n"

    def write(self) -> None:
        with self._lock:
            partial = self._out / ".partial"
            partial.write_text(self.text(), encoding="utf-8")
            partial.replace(self._out / "report.md")
            with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
                for log in sorted(self._logs.iterdir()):
                    archive.writestr(log.name, log.read_bytes()[-_LOG_BYTES:])
            partial.replace(self._out / "logs.zip")

    def announce(self, check: Check) -> None:
        if check.status != "running":
            line = f"{time.monotonic() - self._started:4.0f} s  {check.status:8} {check.name}"
            print(line, check.detail.strip().partition("\n")[0], sep=": ", flush=True)
        self.write()

    @contextmanager
    def kept_current(self, seconds: float = 5) -> Iterator[None]:
        """Also between results, so that the log of a check that hangs is in the archive."""
        over = threading.Event()

        def refresh() -> None:
            while not over.wait(seconds):
                self.write()

        thread = threading.Thread(target=refresh)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
            self.write()


def _entry(check: Check) -> str:
    first, *rest = check.detail.strip().splitlines() or [""]
    status = "**FAILED**" if check.status == "failed" else check.status
    seconds = f" ({check.seconds:.0f} s)" if check.seconds else ""
    line = f"- `{check.name}` {status}{seconds}" + (f": {first}" if first else "")
    return "\n".join([line, "", *(f"      {each}" for each in rest), ""]) if rest else line
