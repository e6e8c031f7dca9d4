"""The checks that a tree must have passed before it is deployed."""

from patchkit import progress
from patchkit.errors import CheckFailed, Refused
from patchkit.remote.jobs.rungs import timed_rung
from patchkit.snapshot import Snapshot
from patchkit.workflows.tree_state import TreeState, require_current
from patchkit.workflows.verify import receipts, structure
from patchkit.workflows.verify.failures import FailureLog
from patchkit.workflows.verify.options import LaunchOptions
from patchkit.workflows.verify.receipts import Receipt
from patchkit.workflows.verify.workflow import Report, verify_state
from patchkit.workspace import Workspace


def require_verified(
    workspace: Workspace,
    snapshot: Snapshot,
    skip_launch: bool = False,
    state: TreeState | None = None,
) -> Receipt:
    """The tree's receipt. If it has none, the static rungs are run first.

    `state` is for a caller that has run `require_current(snapshot, whole=True)` already.
    """
    state = state or require_current(snapshot, whole=True)
    stack, tree_id = state.stack, snapshot.tree_id
    for failure in FailureLog(workspace, snapshot.tree_hash).read():
        if not skip_launch:
            raise Refused(
                f"on this tree, {failure}",
                "nothing was changed. Fix the tree, or rerun `patchkit verify --launch` with "
                "the options of that launch until it passes, or use --skip-launch.",
            )
        progress.warn(f"on this tree, {failure}")
    if receipt := receipts.find(workspace, tree_id, stack):
        # The other static rungs depend on the tree alone. A series' checks may read anything.
        with timed_rung("structure") as rung:
            structure.check(rung, snapshot.head(), stack)
    if receipt is None or rung.failed:
        receipt = require_static_pass(snapshot, state).receipt
    if receipt is None or receipt.tree_id != tree_id:
        raise Refused("the tree changed while it was being verified", "run it again.")
    unsmoked = [
        series.name
        for series in stack
        if series.name not in receipt.smoked and series.has_smoke_test()
    ]
    if unsmoked and not skip_launch:
        raise Refused(
            f"the smoke test of {', '.join(unsmoked)} has not passed on this tree",
            "nothing was changed. Run `patchkit verify --launch` first, or pass --skip-launch.",
        )
    return receipt


def require_static_pass(snapshot: Snapshot, state: TreeState) -> Report:
    """Run the static rungs on the tree with its unsaved edits, and raise unless they pass."""
    report = verify_state(snapshot, state, False, LaunchOptions())
    if report.passed:
        return report
    failed = (rung for rung in report.rungs if rung.failed)
    problems = [f"{rung.name}: {text}" for rung in failed for text in (*rung.problems, *rung.notes)]
    raise CheckFailed(
        "\n  ".join(["the tree does not pass `patchkit verify`", *problems]),
        "nothing was changed.",
    )
