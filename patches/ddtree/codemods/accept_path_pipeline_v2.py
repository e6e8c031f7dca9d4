"""Accept a tree's path after SGLang's sampling pipeline has adjusted each node's logits."""

from patchkit.codemods import Tree

BIND = """
if self.verifies_trees:
    verify = self.acceptor.bind(verify, verify_input)
"""
ACCEPT = """
if self.verifies_trees:
    target_predict = self._accept_ddtree_path(
        batch, verify_input, logits_output, draft_tokens
    )
"""


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    forward.insert_before("logits, info = verify.adjust(...)", BIND)
    forward.insert_before("accept = self._accept_block(...)", ACCEPT)
