"""Read, apply and write diffs.

Text is held as Latin-1 strings, one character a byte, so that any encoding passes through
unchanged and unidiff, which wants `str`, can parse it.
"""

from patchkit.diffs.applying import apply_diff
from patchkit.diffs.making import make_diff
from patchkit.diffs.model import AlreadyApplied

__all__ = ["AlreadyApplied", "apply_diff", "make_diff"]
