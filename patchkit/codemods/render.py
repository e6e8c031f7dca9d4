"""Lay out code for its place in a file. libcst re-indents it without touching its strings."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import libcst as cst

from patchkit.codemods.source import deep_recursion
from patchkit.errors import BadInput

OLD = "__old__"
_BLOCK = "if 1:"
# Expressions that bind tighter than any operator, so that they never need parentheses.
_LITERALS = cst.BaseString | cst.BaseNumber | cst.BaseList | cst.BaseDict | cst.BaseSet
_ATOMS = _LITERALS | cst.Name | cst.Attribute | cst.Call | cst.Subscript


def parse_block(code: str) -> Sequence[cst.BaseStatement]:
    """The statements of `code`, which may be indented as a whole."""
    lines = code.replace("\r\n", "\n").strip("\n").rstrip().split("\n")
    first = next((line for line in lines if line.strip() and line.lstrip()[0] != "#"), "")
    if code.strip() and not first:
        raise BadInput(f"the new code is only a comment:\n{code}", "add comments with a diff.")
    text = "\n".join(lines) + "\n"
    try:
        if first[:1].isspace():
            block = cst.ensure_type(cst.parse_module(f"{_BLOCK}\n{text}").body[0], cst.If).body
            return cst.ensure_type(block, cst.IndentedBlock).body
        # A statement in front keeps opening comments from becoming the module's header.
        return cst.parse_module(f"pass\n{text}").body[1:]
    except cst.ParserSyntaxError as error:
        raise _not_python(code, error) from error


def render_block(statements: Sequence[cst.BaseStatement], indent: str, newline: str) -> str:
    statements = _visited(statements, _BareBlankLines())
    module = cst.Module([], default_indent="\t" if "\t" in indent else "    ")
    if indent:
        wrapper = cst.If(cst.Integer("1"), cst.IndentedBlock(statements, indent=indent))
        text = module.code_for_node(wrapper).removeprefix(f"{_BLOCK}\n")
    else:
        text = module.with_changes(body=statements).code
    return text.replace("\n", newline)


@deep_recursion()
def render_statements(code: str, indent: str, newline: str, old: str | None = None) -> str:
    """`code` at `indent`; a line that says `__old__` becomes the statement `old`."""
    statements = parse_block(code)
    if old is not None and OLD in code:
        statements = _visited(statements, _Substitute(statement=parse_block(old)[0]))
    return render_block(statements, indent, newline)


@deep_recursion()
def transformed(code: str, transformer: cst.CSTTransformer, newline: str) -> str:
    """`code` after `transformer`. An indented definition is parsed inside a block."""
    if code[:1] not in (" ", "\t"):
        return cst.parse_module(code).visit(transformer).code
    opening = _BLOCK + newline
    module = cst.parse_module(opening + code)
    block = cst.ensure_type(module.body[0], cst.If)
    edited = block.with_changes(body=block.body.visit(transformer))
    return module.with_changes(body=[edited]).code.removeprefix(opening)


@deep_recursion()
def render_expression(code: str, old: str, indent: str, newline: str, *, operand: bool) -> str:
    """`code`, with `__old__` filled in, in parentheses if it is an `operand` that needs them."""
    text = textwrap.dedent(code).strip()
    try:
        expression = cst.parse_expression(text)
        if operand:
            expression = _as_operand(expression)
        text = render_block([cst.SimpleStatementLine([cst.Expr(expression)])], indent, "\n").strip()
        if OLD in text:
            # Filled in after indenting, since its lines already stand where they belong.
            original = cst.parse_expression(f"({old})".replace("\r\n", "\n"))
            original = original.with_changes(lpar=original.lpar[1:], rpar=original.rpar[:-1])
            filled = cst.parse_expression(text).visit(_Substitute(expression=original))
            text = cst.Module([]).code_for_node(cast(cst.CSTNode, filled))
    except cst.ParserSyntaxError as error:
        raise _not_python(code, error) from error
    return text.replace("\n", newline)


def _visited(
    statements: Sequence[cst.BaseStatement], transformer: cst.CSTTransformer
) -> Sequence[cst.BaseStatement]:
    return [cast(cst.BaseStatement, statement.visit(transformer)) for statement in statements]


def _as_operand(expression: cst.BaseExpression) -> cst.BaseExpression:
    if expression.lpar or isinstance(expression, _ATOMS):
        return expression
    return expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


class _BareBlankLines(cst.CSTTransformer):
    def leave_EmptyLine(
        self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine
    ) -> cst.EmptyLine:
        return updated_node if updated_node.comment else cst.EmptyLine(indent=False)


@dataclass
class _Substitute(cst.CSTTransformer):
    statement: cst.BaseStatement | None = None
    expression: cst.BaseExpression | None = None

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
        if self.expression and updated_node.value == OLD:
            return _as_operand(self.expression)
        return updated_node

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement:
        if self.statement and updated_node.body[0].deep_equals(cst.Expr(cst.Name(OLD))):
            return self.statement.with_changes(leading_lines=updated_node.leading_lines)
        return updated_node


def _not_python(code: str, error: cst.ParserSyntaxError) -> BadInput:
    return BadInput(f"the new code is not valid Python: {error.message}\n{code}", "correct it.")
