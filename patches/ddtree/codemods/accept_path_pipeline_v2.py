"""Accept a tree's path after SGLang's sampling pipeline has adjusted each node's logits."""

from patchkit.codemods import Tree

BIND = "verify, host_tree = self.acceptor.bind(verify, verify_input)"
ACCEPT = """
if self.verifies_trees:
    target_predict = self._accept_ddtree_path(
        batch, verify_input, logits_output, draft_tokens
    )
"""


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    forward.insert_after("verify_input = self._build_ddtree_verify_input(...)", BIND)
    forward.insert_before("accept = self._accept_block(...)", ACCEPT)
