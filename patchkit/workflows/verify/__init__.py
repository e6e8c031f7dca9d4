"""The ladder: what has been shown about a tree, from compiling it to serving with it."""

from patchkit.workflows.verify.workflow import Report, verify

__all__ = ["Report", "verify"]
