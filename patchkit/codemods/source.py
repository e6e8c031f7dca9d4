"""One Python file as bytes and as a syntax tree, and the definitions in it."""

import ast
import codecs
import functools
import itertools
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from patchkit.errors import DoesNotFit

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
DefinitionNode = FunctionNode | ast.ClassDef
Located = ast.stmt | ast.expr | ast.keyword
Place = tuple[int, int]  # A line, from 1, and a column in bytes, from 0.
# The fields through which a statement holds other statements.
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Raise the recursion limit.

    Python compiles a chain of 3,000 `+` or `elif`, and walking it takes a few frames for each.
    """
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 12_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class Source:
    """`lines` keep their endings, and are numbered as `ast` numbers them, from 1."""

    def __init__(self, path: str, data: bytes) -> None:
        self.bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        self._data = data[len(self.bom) :]
        self.lines = self._data.splitlines(keepends=True)
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]
        self.newline = "\r\n" if self.lines and self.lines[0].endswith(b"\r\n") else "\n"
        try:
            with warnings.catch_warnings(action="ignore"):  # Upstream's bad escapes are not ours.
                self.module = ast.parse(data)
        except (SyntaxError, ValueError) as error:
            line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
            raise DoesNotFit(f"{path}:{line} is not valid Python: {cause}") from error
        except (RecursionError, MemoryError) as error:
            raise DoesNotFit(f"{path} is nested too deeply for Python to parse") from error

    @functools.cached_property
    @deep_recursion()
    def symbols(self) -> list[tuple[str, ast.stmt]]:
        """Classes, functions and assigned names outside functions, by dotted name."""
        return list(_symbols(self.module, "", assignments=True))

    def indent_of(self, node: Located) -> str:
        line = self.lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip(b" \t"))].decode()

    def text_of(self, node: ast.stmt) -> str:
        return self.between((first_line(node), 0), (last_line(node) + 1, 0))

    def between(self, start: Place, end: Place) -> str:
        data = self._data[self._offset(start) : self._offset(end)]
        return data.decode(errors="surrogateescape")

    def has_beside(self, line: int, text: str) -> bool:
        """Whether `text` is just above or below the start of `line`, ignoring blank lines."""
        new = list(_filled(text.encode(errors="surrogateescape").splitlines()))
        above, below = (
            list(itertools.islice(_filled(lines), len(new)))
            for lines in (reversed(self.lines[: line - 1]), self.lines[line - 1 :])
        )
        return bool(new) and new in (above[::-1], below)

    def has_around(self, node: ast.stmt, text: str) -> bool:
        """Whether `text` occurs, at any indentation, in lines that hold `node` and more."""
        new = list(_filled(text.encode(errors="surrogateescape").splitlines()))
        start, end = first_line(node) - 1, last_line(node)
        above, own, below = (
            list(_filled(lines))
            for lines in (self.lines[:start], self.lines[start:end], self.lines[end:])
        )
        more = len(new) - len(own)
        return more > 0 and any(
            _dedented([*above[len(above) - up :], *own, *below[: more - up]]) == _dedented(new)
            for up in range(min(more, len(above)) + 1)
        )

    def spliced(self, start: Place, end: Place, text: str) -> bytes:
        """The file with `text` in place of the bytes from `start` to `end`."""
        data = self._data
        if start[0] > len(self.lines) and data and not data.endswith((b"\n", b"\r")):
            text = self.newline + text
        new = text.encode(errors="surrogateescape")
        return self.bom + data[: self._offset(start)] + new + data[self._offset(end) :]

    def _offset(self, place: Place) -> int:
        line, column = place
        return self._starts[line - 1] + column


def _filled(lines: Iterable[bytes]) -> Iterator[bytes]:
    return filter(None, map(bytes.rstrip, lines))


def _dedented(lines: list[bytes]) -> str:
    return textwrap.dedent(b"\n".join(lines).decode(errors="surrogateescape"))


@functools.lru_cache(maxsize=4)  # The tree of one of SGLang's long files takes tens of megabytes.
def parse(path: str, data: bytes) -> Source:
    return Source(path, data)


def first_line(node: ast.stmt) -> int:
    """Where the statement starts, decorators included."""
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def last_line(node: Located) -> int:
    return node.end_lineno or node.lineno


def span(node: Located) -> tuple[Place, Place]:
    return (node.lineno, node.col_offset), (last_line(node), node.end_col_offset or 0)


def assigned_names(node: ast.AST) -> list[str]:
    targets = node.targets if isinstance(node, ast.Assign) else []
    targets = [node.target] if isinstance(node, ast.AnnAssign) else targets
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _symbols(parent: ast.AST, prefix: str, assignments: bool) -> Iterator[tuple[str, ast.stmt]]:
    for field in _BLOCKS:
        for node in getattr(parent, field, ()):
            if isinstance(node, DefinitionNode):
                yield prefix + node.name, node
                yield from _symbols(node, f"{prefix}{node.name}.", isinstance(node, ast.ClassDef))
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                if assignments:
                    yield from ((prefix + name, node) for name in assigned_names(node))
            else:
                yield from _symbols(node, prefix, assignments)
