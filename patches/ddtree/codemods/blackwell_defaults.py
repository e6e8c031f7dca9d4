"""Give DDTREE the attention backend, and so the page size, that DFLASH gets on SM100."""

from patchkit.codemods import Tree

NAME = "str(speculative_algorithm).upper()"
EITHER = f"""
drafts_a_block = (SpeculativeAlgorithm.DFLASH, SpeculativeAlgorithm.DDTREE)
return {NAME} in [each.name for each in drafts_a_block]
"""


def apply(tree: Tree) -> None:
    test = tree.find_function("_forces_eagle_topk_one")
    test.replace_statement(f"return {NAME} == SpeculativeAlgorithm.DFLASH.name", EITHER)
