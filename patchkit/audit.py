"""A structure check for any series: every place that tests for a name is covered or recorded.

A series that adds a case to a dispatch can apply and compile and still be wrong, because upstream
tests for the old case somewhere that the series never saw. docs/codemods.md describes the record.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from packaging.version import InvalidVersion, Version

from patchkit import tomlfile
from patchkit.codemods import Tree
from patchkit.codemods.index import search
from patchkit.codemods.source import DefinitionNode, deep_recursion, parse
from patchkit.errors import DoesNotFit

_COLLECTIONS = (ast.Tuple, ast.List, ast.Set)


@dataclass(frozen=True)
class Site:
    """One test for a watched name. `scope` is the function or class around it, if any."""

    path: str
    line: int
    scope: str
    test: str
    covered: bool


@dataclass(frozen=True)
class Entry:
    """`count` identical sites that need no change, in the releases from `first` to `last`."""

    path: str
    scope: str
    test: str
    count: int
    first: Version | None
    last: Version | None

    def holds_in(self, release: Version) -> bool:
        return (self.first or release) <= release <= (self.last or release)


@dataclass(frozen=True)
class Audit:
    """What to look for, and the record of the sites that need no change."""

    record: Path
    names: frozenset[str]
    covered_by: frozenset[str]
    skip: tuple[str, ...]
    releases: frozenset[Version]
    entries: tuple[Entry, ...]

    @classmethod
    def load(cls, record: Path) -> Self:
        table = tomlfile.load(record)
        table.check_format(1)
        table.allow("format", "names", "covered_by", "skip", "releases", "reason")
        if not (names := table.strings("names")) or not all(map(str.isidentifier, names)):
            raise table.error("names", "must list identifiers", 'write it as names = ["EAGLE"].')
        return cls(
            record,
            frozenset(names),
            frozenset(table.strings("covered_by")),
            table.strings("skip"),
            frozenset(_version(table, text) for text in table.strings("releases")),
            tuple(entry for reason in table.tables("reason") for entry in _entries(reason)),
        )

    @deep_recursion()
    def sites(self, tree: Tree) -> list[Site]:
        """Every test for one of the names: as a string, an enum member or a predicate."""
        sites: list[Site] = []
        # Parse a file only if a name is quoted, follows a dot or is called there.
        names = "|".join(self.names)
        in_code = re.compile(
            rf"""(?i:["'](?:{names})["'])|\.(?:{names})\b|(?:{names})\(""".encode()
        )
        words = {*self.names, *map(str.lower, self.names)}
        files = {path: data for word in words for path, data in search(tree.files, word).items()}
        for path, data in sorted(files.items()):
            if in_code.search(data) and not any(fnmatchcase(path, glob) for glob in self.skip):
                sites += self._sites_below([parse(path, data).module], path)
        return sites

    def problems(self, tree: Tree) -> list[str]:
        """A line "path:line: what" for each site that is neither covered nor recorded."""
        release = _release_of(tree)
        recorded: dict[tuple[str, str, str], int] = defaultdict(int)
        for entry in self.entries:
            # Code of an unknown version may come from before or after any release.
            if release is None or release not in self.releases or entry.holds_in(release):
                key = (entry.path, entry.scope, entry.test)
                recorded[key] = max(recorded[key], entry.count)
        try:
            sites = self.sites(tree)
        except DoesNotFit as error:  # A file that does not parse; the message has its line.
            return [error.message]
        found = defaultdict(list)
        for site in sites:
            if not site.covered:
                found[site.path, site.scope, site.test].append(site)
        return [
            self._problem(site, len(alike), recorded[key])
            for key, alike in found.items()
            if len(alike) > recorded[key]
            for site in alike
        ]

    def _problem(self, site: Site, found: int, recorded: int) -> str:
        where = f"{site.path}:{site.line}: `{site.test}` in {site.scope or 'the module'}"
        if recorded:
            return f"{where} is one of {found} like it, and {self.record.name} records {recorded}"
        return f"{where} is neither covered by the series nor recorded in {self.record.name}"

    def _sites_below(self, above: list[ast.AST], path: str) -> Iterator[Site]:
        for node in ast.iter_child_nodes(above[-1]):
            if isinstance(node, ast.expr) and _mentions(node, self.names):
                scope = ".".join(n.name for n in above if isinstance(n, DefinitionNode))
                covered = any(_mentions(n, self.covered_by) for n in _condition(node, above))
                yield Site(path, node.lineno, scope, _test_of(node, above), covered)
            yield from self._sites_below([*above, node], path)


def _mentions(node: ast.AST, names: frozenset[str]) -> bool:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        # Code that lowercases its input compares in lower case.
        return node.value in names or node.value in map(str.lower, names)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id in names
    return isinstance(node, ast.Attribute) and node.attr in names


def _test_of(node: ast.expr, above: list[ast.AST]) -> str:
    """A short name for the site, which stays when the code around it is tidied."""
    if isinstance(node, ast.Call):
        return f"{ast.unparse(node.func)}()"
    name = node.attr if isinstance(node, ast.Attribute) else ast.unparse(node)
    if isinstance(parent := above[-1], ast.Call) and parent.func is node:
        return f"{name}()"
    if isinstance(parent, _COLLECTIONS):
        return f"[{name}]"
    if isinstance(parent, ast.Compare):
        negated = isinstance(parent.ops[0], ast.NotEq | ast.IsNot | ast.NotIn)
        return f"{'!=' if negated else '=='} {name}"
    return name


def _condition(node: ast.expr, above: list[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of the whole condition that `node` is a part of."""
    top: ast.AST = node
    joins = (*_COLLECTIONS, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.BinOp, ast.Starred)
    for parent in reversed(above):
        if not (isinstance(parent, joins) or (isinstance(parent, ast.Call) and parent.func is top)):
            break
        top = parent
    return ast.walk(top)


def _release_of(tree: Tree) -> Version | None:
    text = tree.read("_version.py") if tree.exists("_version.py") else ""
    match = re.search(r"""__version__ = (?:version = )?["']([^"']+)""", text)
    try:
        return Version(match[1]) if match else None
    except InvalidVersion:
        return None


def _entries(reason: tomlfile.Table) -> Iterator[Entry]:
    reason.allow("why", "sites").required("why", str)
    for site in reason.tables("sites"):
        site.allow("at", "test", "count", "releases")
        path, _, scope = site.required("at", str).partition(":")
        text = site.optional("releases", str) or ".."
        ends = text.split("..", 1) if ".." in text else (text, text)
        first, last = (_version(site, end) if end else None for end in ends)
        count = site.optional("count", int) or 1
        yield Entry(path, scope, site.required("test", str), count, first, last)


def _version(table: tomlfile.Table, text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        problem = f"holds {text!r}, which is not a version"
        hint = "write 0.5.14, or a range such as 0.5.14..0.5.16."
        raise table.error("releases", problem, hint) from None
