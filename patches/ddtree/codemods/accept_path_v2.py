"""Accept a tree's path before DFlashWorkerV2 accepts the block, which is then that path."""

from patchkit.codemods import Tree

from .names import batch_parameter

ACCEPT = """
if self.verifies_trees:
    self._path_tokens = self._accept_ddtree_path(
        {batch}, verify_input, logits_output, draft_tokens
    )
    sampling_info = None  # Penalties, bias and sampling are done.
"""
PREDICT = '''
def _target_predict(self, logits: torch.Tensor) -> torch.Tensor:
    """The target's token at each position. A tree's walk has chosen them already."""
    return self._path_tokens if self.verifies_trees else torch.argmax(logits, dim=-1)
'''


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    accept = ACCEPT.format(batch=batch_parameter(forward))
    forward.insert_after("logits_output = target_out.logits_output", accept)

    walk = tree.find_function(containing="self._next_accept_bonus_buffers(bs)", file=forward.path)
    logits = "next_token_logits"
    if walk.name == forward.name:
        logits = f"logits_output.{logits}"
    argmax = f"torch.argmax({logits}, dim=-1)"
    walk.replace(argmax, f"self._target_predict({logits})", count=max(1, walk.count(argmax)))
    tree.find_class("DFlashWorkerV2").add_method(PREDICT, after="_next_accept_bonus_buffers")
