"""The Python packages that patchkit changes. This module is also sent to hosts (Python 3.8)."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Package:
    name: str
    """What Python imports, which is also its folder in site-packages."""
    distributions: tuple[str, ...]
    """The names under which pip may have installed it, spelled as on PyPI, the usual one first."""
    upstream_folder: str
    """Where its project's repository keeps it."""

    @property
    def distribution(self) -> str:
        return self.distributions[0]

    def path(self, inside: str) -> str:
        """A path from site-packages, given one inside the package, such as `srt/server_args.py`."""
        return f"{self.name}/{inside}"

    def inside(self, path: str) -> str | None:
        """The reverse of `path`. None for a path that belongs to another package."""
        folder, _, rest = path.partition("/")
        return rest if folder == self.name else None


SGLANG = Package("sglang", ("sglang",), "python/sglang")
