"""The snapshot: a pristine package and the steps applied to it, kept in git."""

from patchkit.snapshot.lock import Lock
from patchkit.snapshot.parking import is_upgrading, require_no_upgrade
from patchkit.snapshot.record import AppliedStep, Record
from patchkit.snapshot.replace import exclusive, replace_snapshot
from patchkit.snapshot.snapshot import Snapshot

__all__ = [
    "AppliedStep",
    "Lock",
    "Record",
    "Snapshot",
    "exclusive",
    "is_upgrading",
    "replace_snapshot",
    "require_no_upgrade",
]
