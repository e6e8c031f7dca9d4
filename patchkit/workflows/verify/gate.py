"""What must have been shown before a tree leaves this machine."""

from __future__ import annotations

from patchkit.errors import CheckFailed, Refused
from patchkit.series import find
from patchkit.snapshot import Snapshot
from patchkit.workflows.verify import receipts
from patchkit.workflows.verify.receipts import Receipt
from patchkit.workflows.verify.workflow import verify
from patchkit.workspace import Workspace


def require_verified(
    workspace: Workspace, snapshot: Snapshot, skip_launch: bool = False
) -> Receipt:
    """The tree's receipt, after climbing the static rungs if it has none."""
    snapshot.require_saved()
    receipt = receipts.find(workspace, snapshot.tree_id) or _climb(workspace)
    if receipt.tree_id != snapshot.tree_id:
        raise Refused("the tree changed while it was being verified", "run it again.")
    unsmoked = [
        name
        for name in snapshot.applied()
        if name not in receipt.smoked and (find(workspace, name).folder / "smoke").is_dir()
    ]
    if unsmoked and not skip_launch:
        raise Refused(
            f"the smoke test of {', '.join(unsmoked)} has not passed on this tree",
            "nothing was changed. Run `patchkit verify --launch` first, or pass --skip-launch.",
        )
    return receipt


def _climb(workspace: Workspace) -> Receipt:
    report = verify(workspace)
    if report.receipt:
        return report.receipt
    problems = [f"{rung.name}: {problem}" for rung in report.rungs for problem in rung.problems]
    raise CheckFailed(
        "\n  ".join(["the tree does not pass `patchkit verify`", *problems]),
        "nothing was changed.",
    )
