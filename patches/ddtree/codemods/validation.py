"""Refuse, in `check_server_args`, whatever DDTree cannot serve exactly."""

from patchkit.codemods import Tree

from .arguments import if_ddtree


def apply(tree: Tree) -> None:
    check = tree.find_function("ServerArgs.check_server_args")
    check.prepend(if_ddtree("self", "args", "check_ddtree_args"))
