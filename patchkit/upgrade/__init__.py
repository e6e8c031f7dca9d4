"""upgrade: carry the applied series to another release."""

from patchkit.upgrade.workflow import Upgraded, abort, resume, start

__all__ = ["Upgraded", "abort", "resume", "start"]
