"""Edits that several codemods make, laid out as SGLang's formatter and isort would."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Sequence

import libcst as cst

from patchkit.codemods import Class, Function, Module, Tree
from patchkit.errors import DoesNotFit

PACKAGE = "sglang.srt.speculative.ddtree"
LINE_LENGTH = 88

Scope = Class | Function | Module


def add_sorted_import(
    tree: Tree, scope: Scope, module: str, names: str, *, typing_only: bool = False
) -> None:
    """Add `from module import names` among the imports from SGLang in `scope`'s file."""
    file = tree.module(scope.path)
    body = file.node.body
    if typing_only:
        blocks = (node for node in body if isinstance(node, ast.If))
        body = next((n.body for n in blocks if ast.unparse(n.test) == "TYPE_CHECKING"), [])
    neighbors = {
        node.module: ast.unparse(node)
        for node in _leading_imports(body)
        if node.module and node.module.startswith("sglang")
    }
    wanted = set(names.split(", "))
    if module in neighbors:
        wanted.update(neighbors[module].partition(" import ")[2].split(", "))
    line = _import_line(module, wanted, indent=4 * typing_only)
    # An import that a function repeats cannot be named by a pattern.
    unique = (
        name for name in _nearest_first(neighbors, module) if file.count(neighbors[name]) == 1
    )
    if nearest := next(unique, None):
        if nearest == module:
            file.replace_statement(neighbors[nearest], line)
        elif nearest < module:
            file.insert_after(neighbors[nearest], line)
        else:
            file.insert_before(neighbors[nearest], line)
    elif typing_only:
        raise DoesNotFit(f"{file.path} imports nothing from SGLang under TYPE_CHECKING")
    else:
        file.add_import(line)


def add_name_to_import(file: Module, module: str, name: str) -> None:
    """Add `name` to the file's `from module import ...`."""
    old = next((n for n in _leading_imports(file.node.body) if n.module == module), None)
    if old is None:
        raise DoesNotFit(f"{file.path} imports nothing from {module}")
    names = {name, *(ast.unparse(alias) for alias in old.names)}
    file.replace_statement(ast.unparse(old), _import_line(module, names, indent=0))


def _nearest_first(names: Collection[str], module: str) -> list[str]:
    earlier = [name for name in names if name <= module]
    return [*reversed(earlier), *(name for name in names if name > module)]


def _import_line(module: str, names: set[str], indent: int) -> str:
    # isort puts constants first, then classes, then functions.
    ordered = sorted(names, key=lambda name: (not name.isupper(), name[0].islower(), name.lower()))
    line = f"from {module} import {', '.join(ordered)}"
    if indent + len(line) <= LINE_LENGTH:
        return line
    listed = "".join(f"    {name},\n" for name in ordered)
    return f"from {module} import (\n{listed})"


def _leading_imports(body: list[ast.stmt]) -> list[ast.ImportFrom]:
    """Those above the first definition, since later ones may depend on it."""
    imports = []
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            break
        if isinstance(node, ast.ImportFrom):
            imports.append(node)
    return imports


def add_field(owner: Class, code: str) -> None:
    """Add a class attribute above the first method, with a blank line on each side."""
    body = owner.node.body
    method = next(node for node in body if isinstance(node, ast.FunctionDef))
    if above := body[: body.index(method)]:
        owner.replace_statement(ast.unparse(above[-1]), f"__old__\n\n{code.strip()}")
    else:
        owner.add_member(code, after=method.name)


def prepend_below_imports(function: Function, code: str) -> None:
    """As `prepend`, but below the imports and comments that open the function."""
    body = function.node.body[ast.get_docstring(function.node) is not None :]
    first = next(node for node in body if not isinstance(node, ast.Import | ast.ImportFrom))
    function.replace_statement(ast.unparse(first), f"{code.rstrip()}\n__old__")


def add_item(tree: Tree, scope: Scope, *, after: str, item: str, at_end: bool = False) -> None:
    """Add `item` to the one tuple in `scope` that has `after`, or that ends with it."""
    wanted = ast.dump(ast.parse(after, mode="eval").body)

    def extended(old: cst.BaseExpression) -> cst.BaseExpression:
        elements = list(cst.ensure_type(old, cst.Tuple).elements)
        place = [_code(element.value) for element in elements].index(after)
        # The new item takes the old one's comma, and the old one an inner comma.
        comma = elements[0].comma if len(elements) > 1 else cst.MaybeSentinel.DEFAULT
        new = elements[place].with_changes(value=cst.parse_expression(item))
        elements[place : place + 1] = [elements[place].with_changes(comma=comma), new]
        return old.with_changes(elements=elements)

    tuples = (node for node in ast.walk(scope.node) if isinstance(node, ast.Tuple))
    found = [
        node for node in tuples if wanted in map(ast.dump, node.elts[-1:] if at_end else node.elts)
    ]
    _rewrite(tree, scope, found, extended, f"a tuple with {after}")


def edit_call(
    tree: Tree, scope: Scope, callee: str, edit: Callable[[cst.Call], cst.Call], *, keyword: str
) -> None:
    """Rewrite the one call of `callee` in `scope` that passes `keyword`."""

    found = [
        node
        for node in ast.walk(scope.node)
        if isinstance(node, ast.Call)
        and any(passed.arg == keyword for passed in node.keywords)
        and ast.unparse(node.func) == callee
    ]
    what = f"a call of {callee} with {keyword}"
    _rewrite(tree, scope, found, lambda old: edit(cst.ensure_type(old, cst.Call)), what)


def with_values(call: cst.Call, values: dict[str, str]) -> cst.Call:
    """`call`, with each argument that is a key of `values` replaced."""
    return call.with_changes(
        args=[
            arg.with_changes(value=cst.parse_expression(values[code]))
            if (code := _code(arg.value)) in values
            else arg
            for arg in call.args
        ]
    )


def with_keyword(call: cst.Call, keyword: str, value: str, *, before: str) -> cst.Call:
    """`call`, with one more keyword argument."""
    args = list(call.args)
    place = next(i for i, arg in enumerate(args) if arg.keyword and arg.keyword.value == before)
    new = args[place].with_changes(
        keyword=cst.Name(keyword), value=cst.parse_expression(value), comma=args[0].comma
    )
    return call.with_changes(args=[*args[:place], new, *args[place:]])


def batch_parameter(forward: Function) -> str:
    """What `forward_batch_generation` calls its batch; 0.5.14 has another name."""
    return forward.node.args.args[1].arg


def _code(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def _rewrite(
    tree: Tree,
    scope: Scope,
    found: Sequence[ast.expr],
    rewrite: Callable[[cst.BaseExpression], cst.BaseExpression],
    what: str,
) -> None:
    """Hand libcst only the one expression, since it takes a second on a large class."""
    if len(found) != 1:
        raise DoesNotFit(f"{what} stands {len(found)} times in {scope}, not once")
    (node,) = found
    lines = tree.read(scope.path).splitlines()[node.lineno - 1 : node.end_lineno]
    indent = len(lines[0]) - len(lines[0].lstrip())
    lines[-1] = lines[-1][: node.end_col_offset]
    text = "\n".join([lines[0][node.col_offset :], *(line[indent:] for line in lines[1:])])
    scope.replace(ast.unparse(node), _code(rewrite(cst.parse_expression(text))))
