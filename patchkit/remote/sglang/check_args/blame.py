"""Turn an exception in SGLang into its statement, the conditions around it and their values."""

import ast
import re
import textwrap
import tokenize
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from patchkit.remote.redact import MASK, is_secret

_MAX_LINES = 12
_MAX_VALUE = 120
_PLAIN = (type(None), bool, int, float, str)
# SGLang's names for its arguments, which a reader knows by their fields alone.
_HOLDERS = re.compile(r"^(self|cfg|view|args|server_args|resolved)\.")


def blame(error: BaseException, package: str) -> dict[str, Any]:
    """The last statement under the folder `package` that ran before `error`."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename.startswith(package)
    ]
    found: dict[str, Any] = {"path": None, "line": None, "function": None}
    if not frames:
        return found | {"source": "", "conditions": [], "values": {}}
    frame, line = frames[-1]
    with tokenize.open(frame.f_code.co_filename) as stream:
        text = stream.read()
    *around, statement = _statements_at(ast.parse(text), line)
    conditions = list(_conditions(around, line))
    # Of an `if` or a loop only the head ran; of anything else, the whole statement.
    body = getattr(statement, "body", None)
    end = max(body[0].lineno - 1, statement.lineno) if body else statement.end_lineno
    lines = text.split("\n")[statement.lineno - 1 : end]
    parts = [node for node in ast.iter_child_nodes(statement) if not isinstance(node, ast.stmt)]
    return {
        "path": frame.f_code.co_filename.removeprefix(package),
        "line": statement.lineno,
        "function": frame.f_code.co_name,
        "source": textwrap.dedent("\n".join(lines[:_MAX_LINES])),
        "conditions": [ast.unparse(test) for test in conditions],
        "values": dict(pair for node in (*parts, *conditions) for pair in _values(node, frame)),
    }


def _statements_at(module: ast.Module, line: int) -> list[ast.stmt]:
    """Outermost first. A decorator stands above the line that its definition starts on."""
    return [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.stmt)
        and [*getattr(node, "decorator_list", ()), node][0].lineno <= line <= (node.end_lineno or 0)
    ]


def _conditions(around: list[ast.stmt], line: int) -> Iterator[ast.expr]:
    for node in around:
        if isinstance(node, ast.If):
            taken = line <= (node.body[-1].end_lineno or 0)
            yield node.test if taken else ast.UnaryOp(ast.Not(), node.test)


def _values(node: ast.AST, frame: FrameType) -> Iterator[tuple[str, str]]:
    """The plain values of the names and attributes in `node`. Nothing is called."""
    name = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""
    if re.fullmatch(r"[\w.]+", name):
        first, *attributes = name.split(".")
        try:
            value = frame.f_locals[first]
            for attribute in attributes:
                value = getattr(value, attribute)
        except Exception:  # A global, or a property that cannot be worked out yet.
            return
        if isinstance(value, _PLAIN):
            shown = MASK if value and is_secret(name) else repr(value)[:_MAX_VALUE]
            yield _HOLDERS.sub("", name), shown
            return
    for child in ast.iter_child_nodes(node):
        yield from _values(child, frame)
