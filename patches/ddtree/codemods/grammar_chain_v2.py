"""Keep DFlash's grammar mask, which follows a chain, off the logits of a tree."""

from patchkit.codemods import Tree

ONLY_A_CHAIN = """
if not self.verifies_trees:
    __old__
"""


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    forward.replace_statement("grammar_mask = build_grammar_vocab_mask(...)", ONLY_A_CHAIN)
