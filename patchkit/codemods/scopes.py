"""The things that a selector finds, and the edits that they take.

An edit rewrites only the lines that it names: every other byte of the file stays.
"""

import ast
import difflib
import itertools
import textwrap
from collections import Counter
from typing import cast

import libcst as cst

from patchkit.codemods import layout, patterns
from patchkit.codemods.render import OLD, render_expression, render_statements, transformed
from patchkit.codemods.source import (
    DefinitionNode,
    FunctionNode,
    Source,
    assigned_names,
    deep_recursion,
    first_line,
    last_line,
    parse,
    span,
)
from patchkit.errors import DoesNotFit
from patchkit.files import File, Overlay
from patchkit.remote.text import decode

# Below these, an expression of any precedence stands without parentheses.
_DELIMITED = (ast.stmt, ast.keyword, ast.List, ast.Set, ast.Tuple, ast.Dict)


class Scope:
    """A module, class or function. It stays valid while its file is edited."""

    def __init__(self, files: Overlay, path: str, name: str = "", ordinal: int = 0) -> None:
        self._files, self._ordinal = files, ordinal
        self.path = path
        self.name = name

    def __str__(self) -> str:
        return f"{self.name} ({self.path})" if self.name else self.path

    @property
    def node(self) -> ast.Module | DefinitionNode:
        """Its `ast` node as the file now stands, for reading only."""
        if not self.name:
            return self._source.module
        named = [node for name, node in self._source.symbols if name == self.name]
        nodes = [node for node in named if isinstance(node, DefinitionNode)]
        if self._ordinal >= len(nodes):
            raise DoesNotFit(f"an earlier edit removed {self}")
        return nodes[self._ordinal]

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 1)

    @property
    def code(self) -> str:
        if isinstance(node := self.node, ast.Module):
            return decode(self._file.data, errors="replace")
        return self._source.text_of(node)

    def count(self, pattern: str) -> int:
        """How many times the expression or statement `pattern` occurs in this scope."""
        return len(patterns.find_all(self.node, patterns.parse_pattern(pattern)))

    def insert_before(self, pattern: str, code: str, *, count: int = 1) -> None:
        """Put `code` above the statement that `pattern` matches, and above its comment."""
        for node in self._statements(pattern, count):
            self._insert(self._top_of(node), code, self._source.indent_of(node))

    def insert_after(self, pattern: str, code: str, *, count: int = 1) -> None:
        """Put `code` below the statement that `pattern` matches."""
        for node in self._statements(pattern, count):
            self._insert(last_line(node) + 1, code, self._source.indent_of(node))

    def replace_statement(self, pattern: str, code: str, *, count: int = 1) -> None:
        """Put `code` in the statement's place. A line `__old__` in it is that statement."""
        for node in self._statements(pattern, count):
            self._replace_lines(node, code)

    def replace(
        self, pattern: str, code: str, *, count: int = 1, inside: str | None = None
    ) -> None:
        """Put the expression `code` in place of an expression. `__old__` in it is that one.

        With `inside`, only matches within the one match of that pattern count.
        """
        wanted = patterns.parse_pattern(pattern)
        if isinstance(wanted, ast.stmt):
            raise DoesNotFit(
                f"`{pattern}` is a statement, not an expression: use replace_statement"
            )
        root = self._exactly(patterns.parse_pattern(inside), 1)[0] if inside else None
        source, nodes = self._source, self._exactly(wanted, count, root)
        parents = {
            child: parent
            for parent in ast.walk(self.node)
            for child in ast.iter_child_nodes(parent)
        }
        for node in nodes:
            parent = parents[node]
            call = parent if isinstance(parent, ast.Call) and node in parent.args else None
            start, end = span(node)
            text = render_expression(
                code,
                source.between(start, end),
                source.indent_of(node),
                source.newline,
                operand=not (call or isinstance(parent, _DELIMITED)),
            )
            if call and end == (call.end_lineno, call.end_col_offset):
                text = f"({text})"  # A lone generator's parentheses are the call's too.
            elif source.between((start[0], 0), start)[-1:].isalnum():
                text = f" {text}"  # As in `return(a, b)`.
            self._splice(start, end, text)

    def add_item(self, pattern: str, code: str) -> None:
        """Add a last item to a tuple, list or set, or a last argument to a call."""
        (node,) = self._exactly(patterns.parse_pattern(pattern), 1)
        self._splice(*span(node), layout.with_item(self._source, node, code.strip()))

    def append(self, code: str) -> None:
        """Put `code` at the end of the body."""
        if body := self.node.body:
            self._insert_below(body[-1], code)
        else:
            self._insert(len(self._source.lines) + 1, code, "")

    def add_import(self, code: str) -> None:
        """Add an import to the top of this scope's file, unless the same one is there."""
        module, wanted = self._source.module, patterns.parse_pattern(code)
        imports = (node for node in module.body if type(node) is type(wanted))
        if ast.dump(wanted) in map(ast.dump, imports):
            return
        opening = module.body[:1] if ast.get_docstring(module) is not None else []
        for node in module.body[len(opening) :]:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                break
            opening.append(node)
        if opening:
            self._insert(last_line(opening[-1]) + 1, code, "")
        else:
            self._insert(first_line(module.body[0]) if module.body else 1, code, "")

    def import_from(self, module: str, *names: str, typing_only: bool = False) -> None:
        """Import `names` in this scope's file, where isort would put them.

        `typing_only` puts them in the file's `if TYPE_CHECKING:`.
        """
        siblings = layout.imports_from_same_package(self._source.module, module, typing_only)
        same = next((node for node in siblings if node.module == module), None)
        known = {ast.unparse(alias) for alias in same.names} if same else set()
        if known.issuperset(names):
            return
        indent = self._source.indent_of(siblings[0]) if siblings else ""
        code = layout.import_statement(module, known.union(names), len(indent))
        earlier = [node for node in siblings if (node.module or "") < module]
        if same:
            self._replace_lines(same, code)
        elif earlier:
            self._insert(last_line(self._require_own_lines(earlier[-1])) + 1, code, indent)
        elif siblings:
            self._insert(self._top_of(self._require_own_lines(siblings[0])), code, indent)
        elif typing_only:
            package = module.partition(".")[0]
            raise DoesNotFit(f"{self.path} imports nothing from {package} under TYPE_CHECKING")
        else:
            self.add_import(code)

    def transform(self, transformer: cst.CSTTransformer) -> None:
        """Run a libcst transformer over this scope alone. It must change something."""
        source, node = self._source, self.node
        if isinstance(node, ast.Module):
            start, end = (1, 0), (len(source.lines) + 1, 0)
        else:
            start, end = (first_line(node), 0), (last_line(node) + 1, 0)
        old = source.between(start, end)
        new = transformed(old, transformer, source.newline)
        if new == old:
            raise DoesNotFit(f"{type(transformer).__name__} changed nothing in {self}")
        self._splice(start, end, new)

    @property
    def _file(self) -> File:
        if (file := self._files.get(self.path)) is None:
            raise DoesNotFit(f"no file {self.path}")
        return file

    @property
    def _source(self) -> Source:
        return parse(self.path, self._file.data)

    def _splice(self, start: tuple[int, int], end: tuple[int, int], text: str) -> None:
        data = self._source.spliced(start, end, text)
        parse(self.path, data)  # An edit that breaks the syntax fails here, not at launch.
        self._files.put(self.path, File(data, self._file.executable))

    def _replace_lines(self, node: ast.stmt, code: str) -> None:
        source = self._source
        indent, old = source.indent_of(self._require_own_lines(node)), source.text_of(node)
        text = render_statements(code, indent, source.newline, old)
        if OLD in code and source.has_around(node, text):
            raise DoesNotFit(f"{self} already has the new code around line {node.lineno}")
        self._splice((first_line(node), 0), (last_line(node) + 1, 0), text)

    def _insert(self, line: int, code: str, indent: str, gap: int = 0) -> None:
        source = self._source
        text = render_statements(code, indent, source.newline)
        if source.has_beside(line, text):  # Upstream has taken the change: never repeat it.
            raise DoesNotFit(f"{self} already has `{text.strip().splitlines()[0]}` at that place")
        self._splice((line, 0), (line, 0), source.newline * gap + text)

    def _insert_below(self, node: ast.stmt, code: str, gap: int = 0) -> None:
        self._require_own_lines(node)
        indent = self._source.indent_of(node)
        opens_definition = code.lstrip().startswith(("def ", "async def ", "class ", "@"))
        spaced = opens_definition or isinstance(node, DefinitionNode)
        self._insert(last_line(node) + 1, code, indent, (1 if indent else 2) if spaced else gap)

    def _top_of(self, node: ast.stmt) -> int:
        line, comment = first_line(node), f"{self._source.indent_of(node)}#".encode()
        while line > 1 and self._source.lines[line - 2].startswith(comment):
            line -= 1
        return line

    @deep_recursion()
    def _exactly(
        self, wanted: ast.AST, count: int, root: ast.AST | None = None
    ) -> list[ast.stmt | ast.expr]:
        """The matches, last first, so that editing one does not move those still to be edited."""
        nodes = patterns.find_all(root or self.node, wanted)
        text = " ".join(ast.unparse(wanted).split())
        if len(nodes) != count:
            problem = f"`{text}` matches {len(nodes)} times in {self}, not {count}"
            if nodes:
                raise DoesNotFit(f"{problem}: lines {', '.join(str(n.lineno) for n in nodes)}")
            heads = {
                ast.unparse(node).partition("\n")[0]: getattr(node, "lineno", 1)
                for node in ast.walk(self.node)
                if type(node) is type(wanted)
            }
            close = difflib.get_close_matches(text, heads, cutoff=0.4)
            nearest = "".join(f"\n  nearest: line {heads[head]}: {head}" for head in close)
            raise DoesNotFit(problem + nearest)
        if any(len(patterns.find_all(node, wanted)) > 1 for node in nodes):
            raise DoesNotFit(f"one match of `{text}` holds another in {self}")
        return nodes[::-1]

    def _statements(self, pattern: str, count: int) -> list[ast.stmt]:
        nodes = self._exactly(patterns.parse_pattern(pattern, statement=True), count)
        return [self._require_own_lines(node) for node in nodes if isinstance(node, ast.stmt)]

    def _require_own_lines(self, node: ast.stmt) -> ast.stmt:
        first, last = (self._source.lines[line - 1] for line in (node.lineno, last_line(node)))
        rest = last[node.end_col_offset :].strip()
        if first[: node.col_offset].strip() or rest[:1] == b";" or first.split()[0] == b"elif":
            raise DoesNotFit(
                f"{self.path}:{node.lineno}: the statement is an `elif` or shares its line, "
                "so nothing can stand beside it"
            )
        return node


class Module(Scope):
    """A whole file."""


class Function(Scope):
    """A function or a method."""

    @property
    def node(self) -> FunctionNode:
        return cast(FunctionNode, super().node)

    def prepend(self, code: str, *, below_imports: bool = False) -> None:
        """Put `code` at the start of the body, below the docstring.

        `below_imports` also leaves the imports and comments that open the body above it.
        """
        node = self.node
        body = node.body[ast.get_docstring(node) is not None :]
        rest = [one for one in body if not isinstance(one, ast.Import | ast.ImportFrom)]
        if below_imports and rest:
            return self._replace_lines(rest[0], f"{textwrap.dedent(code).rstrip()}\n{OLD}")
        if below_imports:
            return self.append(code)
        first = self._require_own_lines(node.body[0])
        line = self._top_of(first) if ast.get_docstring(node) is None else last_line(first) + 1
        return self._insert(line, code, self._source.indent_of(first))

    def add_decorator(self, code: str) -> None:
        """Decorate the function with the expression `code`, below its other decorators."""
        node, source = self.node, self._source
        text = f"{source.indent_of(node)}@{code}{source.newline}"
        before = [ast.dump(decorator) for decorator in node.decorator_list]
        self._splice((node.lineno, 0), (node.lineno, 0), text)
        if ast.dump(self.node.decorator_list[-1]) in before:
            raise DoesNotFit(f"{self} already has `@{code}`")


class Class(Scope):
    """A class."""

    def add_member(self, code: str, *, after: str | None = None) -> None:
        """Add fields or enum members, below the member `after` or else below the last one."""
        fields = [node for node in self.node.body if assigned_names(node)]
        self._add(code, after, (fields or self.node.body)[-1])

    def add_attribute(self, code: str) -> None:
        """Add class attributes as a paragraph of their own, above the first method if possible."""
        above = list(itertools.takewhile(lambda n: not isinstance(n, FunctionNode), self.node.body))
        self._add(code, None, above[-1] if above else self.node.body[0], gap=1)

    def add_method(self, code: str, *, after: str | None = None) -> None:
        """Add methods, below the member `after` or else at the end."""
        self._add(code, after, self.node.body[-1])

    def _add(self, code: str, after: str | None, default: ast.stmt, gap: int = 0) -> None:
        members = {name: node for node in self.node.body for name in _names_of(node)}
        if after is not None and after not in members:
            close = ", ".join(difflib.get_close_matches(after, members)) or "none"
            raise DoesNotFit(f"no member {after} in {self}; nearest: {close}")
        before = self._names()
        self._insert_below(default if after is None else members[after], code, gap)
        if repeated := (self._names() - before).keys() & members.keys():
            raise DoesNotFit(f"{self} already has {min(repeated)}")

    def _names(self) -> Counter[str]:
        return Counter(name for node in self.node.body for name in _names_of(node))


def _names_of(node: ast.stmt) -> list[str]:
    return [node.name] if isinstance(node, DefinitionNode) else assigned_names(node)
