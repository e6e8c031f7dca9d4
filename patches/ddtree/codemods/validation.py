"""Refuse, in `check_server_args`, whatever DDTree cannot serve exactly."""

from patchkit.codemods import Tree

CHECK = """
from sglang.srt.speculative.ddtree.args import check_ddtree_args

check_ddtree_args(self)
"""


def apply(tree: Tree) -> None:
    tree.find_function("ServerArgs.check_server_args").prepend(CHECK)
