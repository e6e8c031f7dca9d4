"""Refuse, in `check_server_args`, whatever DDTree cannot serve exactly."""

import ast

from patchkit.codemods import Tree

from .editing import PACKAGE, add_sorted_import, prepend_below_imports


def apply(tree: Tree) -> None:
    check = tree.find_function("ServerArgs.check_server_args")
    if isinstance(check.node.body[0], ast.ImportFrom):
        prepend_below_imports(check, "check_ddtree_args(self)")
    else:
        check.prepend("check_ddtree_args(self)")
    add_sorted_import(tree, check, f"{PACKAGE}.args", "check_ddtree_args")
