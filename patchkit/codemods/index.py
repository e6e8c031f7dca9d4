"""Find which file holds a symbol: search bytes first, and parse only the files that may."""

from __future__ import annotations

import ast
import difflib
import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from patchkit.codemods.source import parse
from patchkit.files import Changes, Files, Overlay
from patchkit.watching import Search, WatchedFiles


@dataclass(frozen=True)
class Symbol:
    path: str
    name: str
    node: ast.stmt


class _Sources:
    """The Python files of a base, read once however many steps search them."""

    def __init__(self, base: Files) -> None:
        paths = [path for path in base.paths() if path.endswith(".py")]
        if read_all := getattr(base, "read_all", None):  # A commit has a much quicker way.
            self.data: dict[str, bytes] = read_all(paths)
        else:
            self.data = {path: file.data for path in paths if (file := base.get(path))}
        self._holding: dict[bytes, list[str]] = {}

    def candidates(self, wanted: Search) -> list[str]:
        """The paths that may fit. Matching a glob costs far less than reading every file."""
        if wanted.file:
            return fnmatch.filter(self.data, wanted.file)
        needle = wanted.text.encode()
        if needle not in self._holding:
            self._holding[needle] = [path for path, data in self.data.items() if needle in data]
        return self._holding[needle]


_SOURCES: WeakKeyDictionary[Files, _Sources] = WeakKeyDictionary()


def search(
    files: Files, text: str, file: str | None = None, defining: tuple[str, ...] = ()
) -> dict[str, bytes]:
    """The Python files that hold `text`, among those whose path matches the glob `file`.

    With `defining`, only those that may define each of these names.
    """
    wanted = Search(text, file, defining)
    if file and (only := files.get(file)):
        return {file: only.data} if wanted.fits(file, only.data) else {}
    base, changed = files, Changes()
    while isinstance(base, Overlay):
        if isinstance(base, WatchedFiles):
            base.questions.add(wanted)
        changed, base = base.changes | changed, base.base
    if base not in _SOURCES:
        _SOURCES[base] = _Sources(base)
    sources = _SOURCES[base]
    stock = (path for path in sources.candidates(wanted) if path not in changed)
    found = {path: sources.data[path] for path in stock if wanted.fits(path, sources.data[path])}
    found |= {path: new.data for path, new in changed.items() if new and wanted.finds(path, new)}
    return dict(sorted(found.items()))


def find_symbols(files: Files, symbol: str, file: str | None = None) -> list[Symbol]:
    """Every class, function or assigned name called `symbol`.

    `Owner.name` is a member of `Owner`, `name` is at module level, and `*.name` has
    any owner or none.
    """
    any_owner = symbol.startswith("*.")
    wanted = symbol.removeprefix("*.")
    parts = wanted.split(".")
    return [
        Symbol(path, name, node)
        for path, data in search(files, parts[0], file, tuple(parts)).items()
        for name, node in parse(path, data).symbols
        if name == wanted or (any_owner and name.endswith(f".{wanted}"))
    ]


def nearest_symbols(files: Files, symbol: str) -> list[Symbol]:
    """Up to three definitions that the author of `symbol` may have meant."""
    *owners, name = symbol.removeprefix("*.").split(".")
    candidates = find_symbols(files, f"*.{name}")
    if owners and (homes := find_symbols(files, owners[0])):
        for home in homes:
            data = search(files, "", home.path)[home.path]
            candidates += [Symbol(home.path, *entry) for entry in parse(home.path, data).symbols]
    else:
        for close in difflib.get_close_matches((owners or [name])[0], set(_names(files))):
            candidates += find_symbols(
                files, ".".join([close, *owners[1:], name]) if owners else close
            )
            candidates += find_symbols(files, close) if owners else []

    def likeness(candidate: Symbol) -> float:
        same_name = candidate.name.rpartition(".")[2] == name
        return same_name + difflib.SequenceMatcher(None, symbol, candidate.name).ratio()

    unique = {(candidate.path, candidate.name): candidate for candidate in candidates}
    return sorted(unique.values(), key=likeness, reverse=True)[:3]


def _names(files: Files) -> Iterator[str]:
    for data in search(files, "").values():
        yield from (
            name.decode() for name in re.findall(rb"(?m)^(?:class|(?:async )?def) (\w+)", data)
        )
