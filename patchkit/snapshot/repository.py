"""The git repository of snapshot/tree."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from patchkit.errors import PatchkitError
from patchkit.files import File
from patchkit.git import AUTHOR, Git, write_commit, write_data
from patchkit.snapshot.record import Record

OLDEST_GIT = (2, 25)
OWN = Path(".git", "patchkit")
"""Where a tree keeps the description of its base, and the package's dist-info files."""

Commit = tuple[str, Iterable[tuple[str, File | None]]]
"""A message, and the new contents by path."""

_NEWEST = b"refs/patchkit/newest"
# What Python, editors and tools leave beside a file. git need not even list these.
_LEFTOVERS = (
    *("__pycache__/", ".mypy_cache/", ".ruff_cache/", ".pytest_cache/", ".ipynb_checkpoints/"),
    *("*~", ".*.sw?", ".#*", "\\#*#", ".DS_Store", ".idea/", ".vscode/"),
)


class Repository(Git):
    advice = "check the free space. If the snapshot is damaged, move snapshot/tree away and pull."

    @classmethod
    def create(cls, root: Path) -> Self:
        root.mkdir(0o700, parents=True)
        repository = super().create(root)
        (repository.folder / "info" / "exclude").write_text("\n".join([*_LEFTOVERS, ""]))
        said = repository.line("version")
        if tuple(map(int, re.findall(r"\d+", said)[:2])) < OLDEST_GIT:
            oldest = ".".join(map(str, OLDEST_GIT))
            raise PatchkitError(f"{said} is too old", f"install git {oldest} or later.")
        return repository

    def write_history(
        self, parent: str | None, commits: Iterable[Commit], tags: dict[str, Record]
    ) -> None:
        """Add `commits` on `parent`, and point `tags` at the last. No working file is touched."""
        with self.feeding("fast-import", "--quiet", "--force", "--done", "--depth=0") as out:
            out.write(b"reset %s\n%s" % (_NEWEST, f"from {parent}\n".encode() if parent else b""))
            for message, files in commits:
                write_commit(out, _NEWEST, message, files)
            for name, record in tags.items():
                out.write(b"tag %s\nfrom %s\ntagger %s\n" % (name.encode(), _NEWEST, AUTHOR))
                write_data(out, record.dumps().encode())
            out.write(b"done\n")

    def set_tags(self, ids: dict[str, str]) -> None:
        with self.feeding("update-ref", "--stdin") as commands:
            for name, target in ids.items():
                commands.write(f"update refs/tags/{name} {target}\n".encode())

    def remove_stale_locks(self) -> None:
        """Clear what a killed git left in the way. Call it only with the workspace locked."""
        for pattern in ("*.lock", "refs/**/*.lock", "logs/**/*.lock", "objects/pack/tmp_*"):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)
        for path in self.folder.glob("objects/pack/*.keep"):
            if path.read_bytes() in (b"", b"fast-import"):
                path.unlink()
