"""Convert what earlier releases stored. The host's state is converted in `remote/`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from patchkit.diffs import apply_diff
from patchkit.errors import BadInput
from patchkit.files import Overlay
from patchkit.patch_import.decoding import decode
from patchkit.patch_import.locating import locate
from patchkit.patch_import.symlinks import Symlinks


def diff_reader(series_format: int) -> Callable[[bytes, Overlay], None]:
    """In a series of format 1, a step's diff could have any form that `import` reads."""
    return _apply_any_patch if series_format == 1 else apply_diff


def _apply_any_patch(data: bytes, tree: Overlay) -> None:
    commits = enumerate(decode(data))
    parts, outside = locate([replace(p, commit=n) for n, c in commits for p in c.parts], tree)
    if outside or not parts:
        raise BadInput(
            f"{outside[0]} is outside the package" if outside else "the diff holds no change",
            "`patchkit import` stores only the parts of a patch that are inside the package.",
        )
    tree.update(Symlinks().apply(parts, tree))
