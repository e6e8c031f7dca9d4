"""Has the launch rungs climbed in SGLang's environment, here or on a host."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from patchkit.environments.selection import runtime_for
from patchkit.errors import BadInput, CheckFailed
from patchkit.files import Changes, Files, write_changes
from patchkit.remote.jobs import verify
from patchkit.remote.jobs.rungs import LAUNCH, Rung, not_reached
from patchkit.remote.redact import printable
from patchkit.series import Series
from patchkit.workflows.jobs import Order, run_here
from patchkit.workflows.verify.options import LaunchOptions

OnRung = Callable[[Rung], object]
_MOST_STEPS = 6  # The whole job may take this many time-outs for each smoke test.


@dataclass
class Climb:
    """What the job has reported so far."""

    on_rung: OnRung | None = None
    rungs: list[Rung] = field(default_factory=list)
    device: str | None = None
    device_name: str | None = None
    log: str = ""

    def take(self, event: dict[str, Any]) -> None:
        if "rung" in event:
            rung = Rung(**event["rung"])
            rung.detail = printable(rung.detail)  # It may come from a host, and quote its log.
            rung.problems = list(map(printable, rung.problems))
            rung.notes = list(map(printable, rung.notes))
            self.add(rung)
        elif "log" in event:
            self.log = event["log"]
        else:
            self.device, self.device_name = event["device"], event["device_name"]

    def add(self, rung: Rung) -> None:
        if self.rungs and rung.name == "smoke" and self.rungs[-1].name == "import":
            for skipped in not_reached(LAUNCH[1:-1]):  # It failed while preparing.
                self.add(skipped)
        self.rungs.append(rung)
        if self.on_rung:
            self.on_rung(rung)

    def remaining(self) -> Sequence[str]:
        return LAUNCH[LAUNCH.index(self.rungs[-1].name) + 1 :] if self.rungs else LAUNCH


def climb(
    folder: Path,
    base: Files,
    changes: Changes,
    series: Sequence[Series],
    on_rung: OnRung | None = None,
) -> list[Rung]:
    """The launch rungs, on this machine, for any folder that holds a patched `sglang/`."""
    run = partial(run_here, runtime=runtime_for(folder))
    return climb_with(run, base, changes, series, LaunchOptions(), on_rung).rungs


def climb_with(
    run: Callable[[Order], Any],
    base: Files,
    changes: Changes,
    series: Sequence[Series],
    options: LaunchOptions,
    on_rung: OnRung | None,
) -> Climb:
    tested = [one for one in series if (one.folder / "smoke").is_dir()]
    for one in tested:
        if not (one.folder / "smoke" / "smoke.py").is_file():
            raise BadInput(
                f"{one.folder / 'smoke'} has no smoke.py", "add one, or remove the folder."
            )
    request = {
        "changed": sorted(changes),
        "present": [path for path, file in changes.items() if file],
        "smoke": [one.name for one in tested],
        "model": options.model,
        "draft": options.draft,
        "timeout": options.timeout,
    }
    result = Climb(on_rung)
    with tempfile.TemporaryDirectory(prefix="patchkit-") as originals:
        write_changes(Path(originals), {p: file for p in changes if (file := base.get(p))})
        folders = {f"smoke/{one.name}": one.folder / "smoke" for one in tested}
        folders["originals"] = Path(originals)
        script = Path(verify.__file__).with_name("launch_checks.py")
        timeout = options.timeout * _MOST_STEPS * max(1, len(tested))
        try:
            run(Order(script, request, folders, result.take, timeout))
        except CheckFailed as error:  # The job itself died: the rung that it was on has failed.
            result.add(
                Rung((result.remaining() or LAUNCH[-1:])[0], "failed", problems=[str(error)])
            )
    for rung in not_reached(result.remaining()):
        result.add(rung)
    return result
