"""Imports and items in brackets, as isort orders them and black lays them out."""

import ast
import itertools
import re
from collections.abc import Iterable

from patchkit.codemods.patterns import parse_pattern
from patchkit.codemods.source import DefinitionNode, Source, span
from patchkit.errors import DoesNotFit

LINE_LENGTH = 88


def imports_from_same_package(
    file: ast.Module, module: str, typing_only: bool
) -> list[ast.ImportFrom]:
    """Only those above the first definition, since later ones may depend on it."""
    body = file.body
    if typing_only:
        blocks = (node for node in body if isinstance(node, ast.If))
        body = next((n.body for n in blocks if ast.unparse(n.test).endswith("TYPE_CHECKING")), [])
    return [
        node
        for node in itertools.takewhile(lambda node: not isinstance(node, DefinitionNode), body)
        if isinstance(node, ast.ImportFrom) and not node.level and node.names[0].name != "*"
        if (node.module or "").partition(".")[0] == module.partition(".")[0]
    ]


def import_statement(module: str, names: Iterable[str], indent: int) -> str:
    # Constants come first, then classes, then functions.
    ordered = sorted(names, key=lambda name: (not name.isupper(), name[0].islower(), name.lower()))
    line = f"from {module} import {', '.join(ordered)}"
    if indent + len(line) <= LINE_LENGTH:
        return line
    listed = "".join(f"    {name},\n" for name in ordered)
    return f"from {module} import (\n{listed})"


def with_item(source: Source, node: ast.stmt | ast.expr, code: str) -> str:
    """The text of a call, tuple, list or set, with `code` as its last item."""
    if not isinstance(node, ast.Call | ast.Tuple | ast.List | ast.Set):
        raise DoesNotFit(f"line {node.lineno} holds no call, tuple, list or set to add `{code}` to")
    (start, end), items = span(node), _items(node)
    old = source.between(start, end)
    if not items:
        new = old[:-1] + code + old[-1]
    else:
        head = source.between(start, span(items[-1])[1])
        # The last item's own parentheses and its comma come before the rest.
        closing = re.match(r"((\s|#.*\n)*[),])*", old[len(head) : -1])
        head += closing[0] if closing else ""
        rest, newline, bracket = old[len(head) :].rpartition(source.newline)
        if head.endswith(",") and newline:
            new = f"{head}{rest}{newline}{source.indent_of(items[-1])}{code},{newline}{bracket}"
        else:
            new = f"{head.removesuffix(',')}, {code}{old[len(head) :]}"
    result = parse_pattern(f"({new})")
    if type(result) is not type(node) or len(now := _items(result)) != len(items) + 1:
        raise DoesNotFit(f"line {node.lineno}: `{code}` cannot be one more item of `{old}`")
    if ast.unparse(now[-1]) in map(ast.unparse, now[:-1]):
        raise DoesNotFit(f"line {node.lineno} already has `{code}`")
    return new


def _items(node: ast.AST) -> list[ast.expr | ast.keyword]:
    items = [item for field in ("elts", "args", "keywords") for item in getattr(node, field, ())]
    return sorted(items, key=span)
