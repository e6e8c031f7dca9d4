"""`verify`: climb the ladder on the snapshot's tree, and keep the receipts true."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from patchkit.errors import Refused
from patchkit.files import Changes, Overlay, write_atomically
from patchkit.remote.jobs.rungs import LAUNCH, Rung, not_reached
from patchkit.series import Series, find
from patchkit.snapshot import Snapshot, require_no_upgrade
from patchkit.workflows.verify import receipts
from patchkit.workflows.verify.options import LaunchOptions
from patchkit.workflows.verify.receipts import Receipt
from patchkit.workspace import Workspace

if TYPE_CHECKING:
    from patchkit.workflows.verify.launching import Climb


@dataclass
class Report:
    version: str
    tree_id: str
    series: list[str]
    unsaved: list[str]  # Edits that were judged too. With any, no receipt is written or voided.
    passed: bool = False
    rungs: list[Rung] = field(default_factory=list)
    device: str | None = None
    device_name: str | None = None
    host: str | None = None
    card: str | None = None
    ranks: int = 1
    model: str | None = None
    draft: str | None = None
    flags: tuple[str, ...] = ()
    receipt: Receipt | None = None
    log: Path | None = None  # The server's.


def verify(
    workspace: Workspace,
    launch: bool = False,
    options: LaunchOptions | None = None,
    on_rung: Callable[[Rung], object] | None = None,
) -> Report:
    """Judge the tree as it is on disk. A rung that fails is in the report; it does not raise."""
    from patchkit.workflows.verify import static

    options = (options or LaunchOptions()).checked()
    require_no_upgrade(workspace)
    snapshot = Snapshot.open(workspace)
    base, edits = snapshot.base(), snapshot.edits()
    tree = Overlay(base, snapshot.head().changes)
    tree.update(edits)
    series = [find(workspace, name) for name in snapshot.applied()]
    report = Report(snapshot.lock.version, snapshot.tree_id, snapshot.applied(), sorted(edits))

    def take(rung: Rung) -> None:
        report.rungs.append(rung)
        if rung.failed and not edits:  # At once: the user may not wait for the end.
            receipts.void(workspace, report.tree_id)
        if on_rung:
            on_rung(rung)

    static.climb(base, tree, series, take)
    if launch and any(rung.failed for rung in report.rungs):
        for rung in not_reached(LAUNCH):
            take(rung)
    elif launch:
        climb = _launch(workspace, snapshot, tree, series, options, take)
        report.device, report.device_name, report.host = climb.device, climb.device_name, options.on
        if climb.log:
            report.log = workspace.state / "server.log"
            write_atomically(report.log, climb.log.encode())
        _require_unchanged(workspace, report, edits)
    report.passed = not any(rung.failed for rung in report.rungs)
    if report.passed and not edits:
        report.receipt = receipts.record(workspace, _receipt(report))
    return report


def _launch(
    workspace: Workspace,
    snapshot: Snapshot,
    tree: Overlay,
    series: Sequence[Series],
    options: LaunchOptions,
    on_rung: Callable[[Rung], object],
) -> Climb:
    from patchkit.workflows import jobs
    from patchkit.workflows.verify.launching import climb_with

    if options.on:
        run = partial(
            jobs.run_on_host,
            workspace=workspace,
            host=options.on,
            tree=tree,
            version=snapshot.lock.version,
            gpu=options.gpu,
        )
    else:
        runtime = jobs.runtime_of_snapshot(snapshot, options.python, options.gpu)
        run = partial(jobs.run_here, runtime=runtime)
    return climb_with(run, tree.base, tree.changes, series, options, on_rung)


def _require_unchanged(workspace: Workspace, report: Report, edits: Changes) -> None:
    """The server read its files from disk, and a launch is long enough for them to change."""
    now = Snapshot.open(workspace)
    if (now.tree_id, now.edits()) != (report.tree_id, edits):
        raise Refused(
            "the tree changed during the launch, so the result holds for neither version",
            "run `patchkit verify --launch` again.",
        )


def _receipt(report: Report) -> Receipt:
    passed = [rung for rung in report.rungs if rung.status == "passed"]
    return Receipt(
        report.tree_id,
        datetime.now(timezone.utc).isoformat(timespec="seconds"),
        rungs=tuple(dict.fromkeys(rung.name for rung in passed)),
        smoked=tuple(rung.series for rung in passed if rung.name == "smoke" and rung.series),
        device=report.device,
        device_name=report.device_name,
        host=report.host,
        card=report.card,
        ranks=report.ranks,
        model=report.model,
        draft=report.draft,
        flags=report.flags,
    )
