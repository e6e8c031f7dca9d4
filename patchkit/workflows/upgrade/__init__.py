"""upgrade: carry the applied series to another release."""

from patchkit.workflows.upgrade.workflow import Upgraded, abort, resume, start

__all__ = ["Upgraded", "abort", "resume", "start"]
