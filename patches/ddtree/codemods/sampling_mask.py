"""Serve the sampling mask of a sampled request where DFLASH lacks its sampling kernel."""

from patchkit.codemods import Tree

NO_KERNEL = "req.sampling_params.top_k > 1 and not is_dflash_sampling_verify_available()"
UNLESS_DDTREE = """(
    req.sampling_params.top_k > 1
    and not is_dflash_sampling_verify_available()
    and not spec_algorithm.is_ddtree()
)"""


def apply(tree: Tree) -> None:
    check = tree.find_function(containing=NO_KERNEL, file="*/spec_sampling_mask.py")
    check.replace(NO_KERNEL, UNLESS_DDTREE)
