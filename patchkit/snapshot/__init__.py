"""The snapshot: a pristine package and the steps applied to it, kept in git."""

from patchkit.snapshot.backups import is_backup
from patchkit.snapshot.lock import Lock
from patchkit.snapshot.record import AppliedStep, Record
from patchkit.snapshot.replace import relock, replace_snapshot
from patchkit.snapshot.snapshot import Snapshot, is_upgrading, require_no_upgrade, upgrade_journal
from patchkit.snapshot.transaction import exclusive, transaction

__all__ = [
    "AppliedStep",
    "Lock",
    "Record",
    "Snapshot",
    "exclusive",
    "is_backup",
    "is_upgrading",
    "relock",
    "replace_snapshot",
    "require_no_upgrade",
    "transaction",
    "upgrade_journal",
]
