"""verify: check a tree rung by rung, from compiling it to serving with it."""

from patchkit.workflows.verify.workflow import Report, verify

__all__ = ["Report", "verify"]
