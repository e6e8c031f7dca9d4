"""Find which file holds a symbol: search bytes first, and parse only the files that may."""

import ast
import difflib
import fnmatch
import re
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from patchkit.codemods.source import parse
from patchkit.files import Changes, Files, Overlay


@dataclass(frozen=True)
class Symbol:
    path: str
    name: str
    node: ast.stmt


_SOURCES: WeakKeyDictionary[Files, dict[str, bytes]] = WeakKeyDictionary()
"""The Python files of each base, read once however many steps search them."""


def search(
    files: Files, text: str, file: str | None = None, defining: tuple[str, ...] = ()
) -> dict[str, bytes]:
    """The Python files that hold `text`, among those whose path matches the glob `file`.

    With `defining`, only those that may define each of these names.
    """
    sources = {file: only.data} if file and (only := files.get(file)) else _sources(files, file)
    needle = text.encode()
    return {
        path: data
        for path, data in sorted(sources.items())
        if needle in data and all(_may_define(data, name.encode()) for name in defining)
    }


def _sources(files: Files, glob: str | None) -> dict[str, bytes]:
    base, changed = files, Changes()
    while isinstance(base, Overlay):
        changed, base = base.changes | changed, base.base
    if base not in _SOURCES:
        paths = fnmatch.filter(base.paths(), "*.py")
        _SOURCES[base] = {path: file.data for path in paths if (file := base.get(path))}
    sources = {path: data for path, data in _SOURCES[base].items() if path not in changed}
    sources |= {path: new.data for path, new in changed.items() if new and path.endswith(".py")}
    return {path: sources[path] for path in fnmatch.filter(sources, glob)} if glob else sources


def _may_define(data: bytes, name: bytes) -> bool:
    for match in re.finditer(re.escape(name) + rb"\b(?=[ \t]*(.?))", data):
        before = data[data.rfind(b"\n", 0, match.start()) + 1 : match.start()]
        before = before.strip(b" \t\xef\xbb\xbf")
        if before in (b"class", b"def", b"async def") or (not before and match[1] in (b":", b"=")):
            return True
    return False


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
        code = b"\n".join(search(files, "").values())
        names = map(bytes.decode, re.findall(rb"(?m)^(?:class|(?:async )?def) (\w+)", code))
        first, *rest = *owners, name
        for close in difflib.get_close_matches(first, set(names)):
            candidates += find_symbols(files, ".".join([close, *rest])) + find_symbols(files, close)

    def likeness(candidate: Symbol) -> float:
        same_name = candidate.name.rpartition(".")[2] == name
        return same_name + difflib.SequenceMatcher(None, symbol, candidate.name).ratio()

    unique = {(candidate.path, candidate.name): candidate for candidate in candidates}
    return sorted(unique.values(), key=likeness, reverse=True)[:3]
