"""Size the graphs' shared logits buffer by the schedule."""

from patchkit.codemods import Tree

ROWS = """
if self.spec_algorithm.is_ddtree():
    return ddtree_memory.logits_rows(self)
"""


def apply(tree: Tree) -> None:
    rows = tree.find_function("ModelRunner.max_decode_logits_rows")
    rows.prepend(ROWS)
    rows.add_import("from sglang.srt.speculative.ddtree import memory as ddtree_memory")
