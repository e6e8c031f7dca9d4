"""Accept a tree's path after SGLang's sampling pipeline has adjusted each node's logits."""

from patchkit.codemods import Tree

BIND = """
if self.verifies_trees:
    verify = verify_input.as_verify_step(verify)
"""
ACCEPT = """
if self.verifies_trees:
    self._accept_ddtree_path(batch, verify_input, logits_output, draft_tokens)
    target_predict = self.accepted_path.tokens
"""


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    forward.insert_before("logits, info = verify.adjust(...)", BIND)
    forward.insert_before("accept = self._accept_block(...)", ACCEPT)
