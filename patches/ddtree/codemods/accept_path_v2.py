"""Accept a tree's path before DFlashWorkerV2 accepts the block, which is then that path."""

import ast

from patchkit.codemods import Tree

ACCEPT = """
if self.verifies_trees:
    self._accept_ddtree_path({batch}, verify_input, logits_output, draft_tokens)
    sampling_info = None  # Penalties, bias and sampling are done.
"""
ARGMAX = "torch.argmax(..., dim=-1)"


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    assert isinstance(forward.node, ast.FunctionDef)
    batch = forward.node.args.args[1].arg
    forward.insert_after("logits_output = target_out.logits_output", ACCEPT.format(batch=batch))

    walk = tree.find_function(containing="self._next_accept_bonus_buffers(bs)", file=forward.path)
    chosen = "self.accepted_path.tokens if self.verifies_trees else __old__"
    walk.replace(ARGMAX, chosen, count=max(1, walk.count(ARGMAX)))
