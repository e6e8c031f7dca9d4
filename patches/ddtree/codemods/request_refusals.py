"""Let DDTree decide which requests it refuses. DFLASH keeps its own refusals."""

from patchkit.codemods import Tree

DFLASH_CHECK = "error_msg = validate_dflash_request(...)"

DDTREE_CHECK = """
if self.spec_algorithm.is_ddtree():
    error_msg = validate_ddtree_request(req, error_msg)
"""


def apply(tree: Tree) -> None:
    admit = tree.find_function(containing=DFLASH_CHECK)
    admit.add_import("from sglang.srt.speculative.ddtree.requests import validate_ddtree_request")
    admit.insert_after(DFLASH_CHECK, DDTREE_CHECK)
