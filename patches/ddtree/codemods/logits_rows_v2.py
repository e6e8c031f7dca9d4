"""Size the graphs' shared logits buffer by the schedule."""

from patchkit.codemods import Tree

from .names import PACKAGE

ROWS = f"""
if self.spec_algorithm.is_ddtree():
    from {PACKAGE}.memory import logits_rows

    return logits_rows(self)
"""


def apply(tree: Tree) -> None:
    tree.find_function("ModelRunner.max_decode_logits_rows").prepend(ROWS)
