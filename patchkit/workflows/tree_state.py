"""Check that snapshot/tree is what the lock and the series on disk describe.

`git pull` changes the lock and the series, but not the tree. So every command that verifies or
deploys the tree checks here first.
"""

from contextlib import suppress
from dataclasses import dataclass

from patchkit import progress
from patchkit.errors import BadInput, DoesNotFit, Refused
from patchkit.files import Changes
from patchkit.series import Series, available, fingerprint, resolve
from patchkit.series.catalog import runs_own_code
from patchkit.snapshot import Snapshot, require_no_upgrade
from patchkit.snapshot.snapshot import unsaved
from patchkit.workflows.apply import compute, holds, other_base


@dataclass(frozen=True)
class TreeState:
    stack: list[Series]
    """The applied series, as they are on disk."""
    edits: Changes
    partial: str | None
    """A description of the stack, if it is a partial one."""


@dataclass(frozen=True)
class Staleness:
    cause: str
    remedy: str = "patchkit apply"

    def __str__(self) -> str:
        return f"{self.cause}; `{self.remedy}` rebuilds the tree"


def require_current(snapshot: Snapshot, *, whole: bool = False) -> TreeState:
    """Refuse a stale tree. With `whole`, also refuse unsaved edits and a partial stack."""
    require_no_upgrade(snapshot.workspace)
    edits, partial = snapshot.edits(), snapshot.record.partial
    if stale := staleness(snapshot):
        first = "Keep your unsaved edits with `patchkit save`, then run" if edits else "Run"
        raise Refused(
            f"snapshot/tree is out of date: {stale.cause}",
            f"nothing was changed. {first} `{stale.remedy}`.",
        )
    if whole and edits:
        raise unsaved(edits)
    if whole and partial:
        raise Refused(
            f"snapshot/tree is {partial}",
            "nothing was changed. `patchkit apply` restores the whole stack.",
        )
    warn_if_partial(snapshot)
    if difference := difference_from_lock(snapshot):
        progress.warn(difference)
    return TreeState(applied_stack(snapshot), edits, partial)


def require_base(snapshot: Snapshot) -> Snapshot:
    """Refuse a base that the lock does not name. For commands that compute the series anew."""
    if (named := snapshot.named()) and not snapshot.has_base_of(named):
        raise other_base(named)
    return snapshot


def warn_if_partial(snapshot: Snapshot) -> None:
    if partial := snapshot.record.partial:
        progress.warn(f"snapshot/tree is {partial}")


def warn_unless_current(snapshot: Snapshot) -> None:
    """Warn of a partial or stale tree. For commands that only report on its steps."""
    require_no_upgrade(snapshot.workspace)
    warn_if_partial(snapshot)
    with suppress(BadInput):  # A broken series does not stop a look at what it gave before.
        if stale := staleness(snapshot):
            progress.warn(str(stale))


def applied_stack(snapshot: Snapshot) -> list[Series]:
    """Load the applied series."""
    return resolve(snapshot.workspace, snapshot.applied())


def staleness(snapshot: Snapshot) -> Staleness | None:
    """Why the tree is not what the workspace describes, if it is not."""
    named, record = snapshot.named(), snapshot.record
    if named is None:
        return Staleness("snapshot/lock.toml is missing")
    if not snapshot.has_base_of(named):
        cause = f"snapshot/lock.toml names another package, from {named.origin}"
        return Staleness(cause, "patchkit pull && patchkit apply")
    if named.series not in (None, record.series) and not record.left_out:
        return Staleness(
            f"snapshot/lock.toml names {_listed(named.series)}, and the tree has "
            f"{_listed(record.series)}"
        )
    if gone := [name for name in record.series if name not in available(snapshot.workspace)]:
        return Staleness(f"the series {gone[0]} is gone", f"patchkit unapply {gone[0]}")
    if record.series and not _series_give_the_tree(snapshot):
        return Staleness("the series changed after they were applied")
    if named.tree_hash not in (None, record.lock_tree_hash, snapshot.tree_hash):
        return Staleness("snapshot/lock.toml records another tree for these series")
    return None


def difference_from_lock(snapshot: Snapshot) -> str | None:
    """The warning for a tree that `apply` built, and found to differ from the lock's."""
    named, record = snapshot.named(), snapshot.record
    if record.left_out or not (named and record.lock_tree_hash):
        return None
    if named.tree_hash != record.lock_tree_hash:
        return None
    return (
        "the series give another tree than snapshot/lock.toml recorded; "
        f"`patchkit apply {' '.join(record.series)}` records this one"
    )


def _series_give_the_tree(snapshot: Snapshot) -> bool:
    """Whether the series still produce the applied tree.

    Diffs, shipped files and the bundled codemods depend on nothing but the tree and what the
    fingerprint covers. In every other case the steps are run.
    """
    record, stack = snapshot.record, applied_stack(snapshot)
    if not runs_own_code(stack) and fingerprint(stack) == record.fingerprint:
        return True
    try:
        return holds(snapshot, stack, compute(snapshot, stack, leave_out=record.left_out))
    except DoesNotFit:
        return False


def _listed(names: tuple[str, ...] | None) -> str:
    return ", ".join(names) if names else "no series"
