"""Note what a step reads of a package, so that its result can be reused."""

from __future__ import annotations

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from patchkit.files import File, Files, Overlay


class Search(NamedTuple):
    """The Python files that hold `text`, fit the glob `file`, and may define all of `names`."""

    text: str
    file: str | None = None
    names: tuple[str, ...] = ()

    def finds(self, path: str, file: File | None) -> bool:
        return file is not None and path.endswith(".py") and self.fits(path, file.data)

    def fits(self, path: str, data: bytes) -> bool:
        return (
            (not self.file or path == self.file or fnmatchcase(path, self.file))
            and self.text.encode() in data
            and all(_may_define(data, name.encode()) for name in self.names)
        )


Question = str | Search | None
"""The content of the file at a path, the result of a search, or (None) the list of paths."""


class WatchedFiles(Overlay):
    """Wraps a tree and records each read. `codemods.index.search` records its searches here too."""

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        self.questions: set[Question] = set()

    def paths(self) -> Collection[str]:
        self.questions.add(None)
        return self.base.paths()

    def get(self, path: str) -> File | None:
        self.questions.add(path)
        return self.base.get(path)


def _may_define(data: bytes, name: bytes) -> bool:
    for match in re.finditer(re.escape(name) + rb"\b(?=[ \t]*(.?))", data):
        before = data[data.rfind(b"\n", 0, match.start()) + 1 : match.start()]
        before = before.strip(b" \t\xef\xbb\xbf")
        if before in (b"class", b"def", b"async def") or (not before and match[1] in (b":", b"=")):
            return True
    return False
