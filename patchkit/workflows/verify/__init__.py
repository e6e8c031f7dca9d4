"""verify: run a tree's checks (rungs) in order, from compiling it to serving with it."""

from patchkit.workflows.verify.workflow import Report, verify

__all__ = ["Report", "verify"]
