"""patchkit's own source files, as they are sent to another Python."""

from __future__ import annotations

from pathlib import Path

_ROOT = Path(__file__).parents[2]
_FOR_JOBS = ("patchkit/launch/", "patchkit/remote/jobs/", "patchkit/remote/cpu_shim/")


def files(*, jobs: bool = False) -> dict[str, bytes]:
    """By path, from the folder that holds `patchkit/`."""
    found = [_ROOT / "patchkit/__init__.py", _ROOT / "patchkit/errors.py"]
    found += [*_ROOT.glob("patchkit/remote/**/*.py"), *_ROOT.glob("patchkit/launch/*.py")]
    paths = sorted(file.relative_to(_ROOT).as_posix() for file in found)
    return {p: (_ROOT / p).read_bytes() for p in paths if jobs or not p.startswith(_FOR_JOBS)}
