"""What must have been shown before a tree leaves this machine."""

from __future__ import annotations

from patchkit import progress
from patchkit.errors import CheckFailed, Refused
from patchkit.snapshot import Snapshot
from patchkit.workflows.tree_state import require_current
from patchkit.workflows.verify import receipts
from patchkit.workflows.verify.receipts import Receipt
from patchkit.workflows.verify.workflow import Report, verify
from patchkit.workspace import Workspace


def require_verified(
    workspace: Workspace, snapshot: Snapshot, skip_launch: bool = False
) -> Receipt:
    """The tree's receipt. If it has none, the static rungs are run first."""
    stack, tree_id = require_current(snapshot, whole=True).stack, snapshot.tree_id
    for failure in receipts.failed_launches(workspace, tree_id):
        if not skip_launch:
            raise Refused(
                f"on this tree, {failure}",
                "nothing was changed. Mend the tree, or have `patchkit verify --launch` pass in "
                "a launch as strong as that one, or pass --skip-launch.",
            )
        progress.warn(f"on this tree, {failure}")
    receipt = receipts.find(workspace, tree_id, stack) or require_static_pass(workspace).receipt
    if receipt is None or receipt.tree_id != tree_id:
        raise Refused("the tree changed while it was being verified", "run it again.")
    unsmoked = [
        series.name
        for series in stack
        if series.name not in receipt.smoked and (series.folder / "smoke").is_dir()
    ]
    if unsmoked and not skip_launch:
        raise Refused(
            f"the smoke test of {', '.join(unsmoked)} has not passed on this tree",
            "nothing was changed. Run `patchkit verify --launch` first, or pass --skip-launch.",
        )
    return receipt


def require_static_pass(workspace: Workspace) -> Report:
    """Run the static rungs on the tree as it is on disk, and raise unless they pass."""
    report = verify(workspace)
    if report.passed:
        return report
    failed = (rung for rung in report.rungs if rung.failed)
    problems = [f"{rung.name}: {text}" for rung in failed for text in (*rung.problems, *rung.notes)]
    raise CheckFailed(
        "\n  ".join(["the tree does not pass `patchkit verify`", *problems]),
        "nothing was changed.",
    )
