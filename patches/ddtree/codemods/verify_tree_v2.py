"""Branch between the tree and the chain where DFlashWorkerV2 builds the target's input."""

import ast

from patchkit.codemods import Tree

BRANCH = """
if self.verifies_trees:
    verify_input = self._build_ddtree_verify_input({batch}, verify_input)
"""


def apply(tree: Tree) -> None:
    worker = tree.find_class("DFlashWorkerV2")
    worker.add_member("verifies_trees = False")
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    assert isinstance(forward.node, ast.FunctionDef)
    batch = forward.node.args.args[1].arg
    forward.insert_after("verify_input = DFlashVerifyInput(...)", BRANCH.format(batch=batch))
