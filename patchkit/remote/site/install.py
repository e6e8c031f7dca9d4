"""The SGLang that this Python really imports, which need not be the one in site-packages."""

from __future__ import annotations

import importlib.util
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchkit.errors import BadInput

PACKAGE = "sglang"
STATE = ".patchkit"


class Install(NamedTuple):
    package: Path
    version: str
    # The installer's folder for this package, if it left one.
    dist_info: Path | None
    # None where no RECORD lists the package's files: editable installs and bare checkouts.
    record: Path | None

    @property
    def state(self) -> Path:
        """patchkit's state folder, beside the package: same filesystem, but safe from pip."""
        return self.package.parent / STATE

    def has_leftovers(self) -> bool:
        """Whether a deployment is under way, or was cut short."""
        try:
            return (self.state / "work").exists()
        except PermissionError:
            return False


def locate() -> Install:
    spec = importlib.util.find_spec(PACKAGE)
    if spec is None:
        raise BadInput(
            f"{sys.executable} has no SGLang",
            "name the environment that has it, as HOST:/path/to/venv.",
        )
    if not spec.origin:
        folders = ", ".join(spec.submodule_search_locations or ())
        raise BadInput(
            f"{sys.executable} takes {folders} for SGLang, but it has no __init__.py",
            "that folder is left over from an earlier install: remove it.",
        )
    imported = Path(spec.origin).parent
    package = imported.resolve()
    written = _written_version(package)
    beside = [path for path in _dist_infos(imported.parent) if _lists_package(path)]
    if beside:
        # An interrupted pip can leave two.
        dist_info = next((path for path in beside if _version(path) == written), beside[0])
        return Install(package, _version(dist_info), dist_info, dist_info / "RECORD")
    editable = [
        path
        for folder in sys.path
        for path in _dist_infos(Path(folder))
        if not _lists_package(path)
    ]
    version = written or (_version(editable[0]) if editable else "0.0.0.dev0")
    return Install(package, version, editable[0] if editable else None, None)


def _dist_infos(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{PACKAGE}-*.dist-info"))


def _lists_package(dist_info: Path) -> bool:
    try:
        return f"\n{PACKAGE}/__init__.py,".encode() in b"\n" + (dist_info / "RECORD").read_bytes()
    except OSError:
        return False


def _version(dist_info: Path) -> str:
    with suppress(OSError):
        if found := re.search(rb"(?m)^Version: *(\S+)", (dist_info / "METADATA").read_bytes()):
            return found[1].decode(errors="replace")
    return dist_info.stem.partition("-")[2]


def _written_version(package: Path) -> str | None:
    for name in ("_version.py", "version.py"):
        with suppress(OSError):
            text = (package / name).read_text(encoding="utf-8", errors="replace")
            if found := re.search(r"""^__version__ = (?:version = )?["'](.+)["']""", text, re.M):
                return found[1]
    return None
