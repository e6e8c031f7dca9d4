"""Refuse, in `check_server_args`, whatever DDTree cannot serve exactly."""

import ast

from patchkit.codemods import Tree

from .names import PACKAGE


def apply(tree: Tree) -> None:
    check = tree.find_function("ServerArgs.check_server_args")
    if isinstance(check.node.body[0], ast.ImportFrom):
        check.prepend("check_ddtree_args(self)", below_imports=True)
    else:
        check.prepend("check_ddtree_args(self)")
    check.import_from(f"{PACKAGE}.args", "check_ddtree_args")
