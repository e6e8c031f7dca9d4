"""Match Python code by its structure, whatever its layout, quotes or comments.

A pattern is one expression or statement. `...` in it stands for any one expression, for any run
of arguments, items or statements, and, in a call, for any keywords that it does not name.
"""

import ast
import textwrap
from collections.abc import Sequence

from patchkit.errors import BadInput

_IGNORED = {"ctx", "type_comment", "kind"}
_OPTIONAL_BLOCKS = {"orelse", "finalbody", "decorator_list"}


def parse_pattern(code: str, *, statement: bool = False) -> ast.AST:
    """The pattern's node: an expression where it is one, unless `statement` is set."""
    try:
        (node,) = ast.parse(textwrap.dedent(code).strip()).body
    except (SyntaxError, ValueError) as error:
        raise BadInput(
            f"the pattern {code!r} is not one Python expression or statement",
            "write it as it would stand in the source, such as `if x: ...` or `f(...)`.",
        ) from error
    return node.value if isinstance(node, ast.Expr) and not statement else node


def find_all(root: ast.AST, pattern: ast.AST) -> list[ast.stmt | ast.expr]:
    """The matching nodes below `root`, in source order."""
    kinds = (node for node in ast.walk(root) if isinstance(node, ast.stmt | ast.expr))
    found = [node for node in kinds if type(node) is type(pattern) and _matches(node, pattern)]
    if found and isinstance(pattern, ast.Constant):
        # `ast` calls the text between an f-string's braces a constant, but it is no expression.
        texts = {text for n in ast.walk(root) if isinstance(n, ast.JoinedStr) for text in n.values}
        found = [node for node in found if node not in texts]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def words(pattern: ast.AST) -> list[str]:
    """Names that any match must spell out, longest first: a cheap test before parsing."""
    found = {
        value
        for node in ast.walk(pattern)
        for field in ("id", "attr", "name", "arg", "value")
        if isinstance(value := getattr(node, field, None), str) and value.isidentifier()
    }
    return sorted(found, key=lambda word: (-len(word), word))


def _is_wildcard(node: object) -> bool:
    node = node.value if isinstance(node, ast.Expr) else node
    return isinstance(node, ast.Constant) and node.value is ...


def _matches(node: object, pattern: object) -> bool:
    if _is_wildcard(pattern):
        return node is not None
    if isinstance(pattern, list):
        return isinstance(node, list) and _matches_run(node, pattern)
    if type(node) is not type(pattern):
        return False
    if not isinstance(pattern, ast.AST):
        return node == pattern
    for field, wanted in ast.iter_fields(pattern):
        if field in _IGNORED or (field in _OPTIONAL_BLOCKS and not wanted):
            continue
        found = getattr(node, field, None)
        if isinstance(pattern, ast.Call) and field == "keywords":
            if not _matches_keywords(found or [], pattern):
                return False
        elif not _matches(found, wanted):
            return False
    return True


def _matches_run(nodes: Sequence[object], patterns: Sequence[object]) -> bool:
    if not patterns:
        return not nodes
    first, *rest = patterns
    if _is_wildcard(first):
        return any(_matches_run(nodes[skip:], rest) for skip in range(len(nodes) + 1))
    return bool(nodes) and _matches(nodes[0], first) and _matches_run(nodes[1:], rest)


def _matches_keywords(keywords: list[ast.keyword], call: ast.Call) -> bool:
    if len(keywords) != len(call.keywords) and not any(map(_is_wildcard, call.args)):
        return False
    return all(any(_matches(found, wanted) for found in keywords) for wanted in call.keywords)
