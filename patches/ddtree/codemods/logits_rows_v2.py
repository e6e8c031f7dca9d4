"""Size the graphs' shared logits buffer by the schedule."""

from patchkit.codemods import Tree

from .names import PACKAGE

ROWS = """
if self.spec_algorithm.is_ddtree():
    return logits_rows(self)
"""


def apply(tree: Tree) -> None:
    rows = tree.find_function("ModelRunner.max_decode_logits_rows")
    rows.prepend(ROWS)
    rows.import_from(f"{PACKAGE}.memory", "logits_rows")
