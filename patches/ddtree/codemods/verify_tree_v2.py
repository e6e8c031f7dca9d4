"""Branch between the tree and the chain where DFlashWorkerV2 builds the target's input."""

from patchkit.codemods import Tree

from .names import batch_parameter

FLAG = "verifies_trees = False  # True in DDTreeWorker."
BRANCH = """
if self.verifies_trees:
    verify_input = self._build_ddtree_verify_input(
        {batch}, verify_input, draft_logits_output
    )
"""
FIELDS = """
# [bs * width]: where the target writes each node's KV.
cache_slots: torch.Tensor | None = None
# DFlash adds a block to the host's lengths, but a mask is planned without it.
prefix_lens_cpu: torch.Tensor | None = None
"""
PREPARE = '''
def prepare_for_verify(self, batch: ScheduleBatch, *args, **kwargs):
    """Widen the batch's KV writes from the drafter's block to the tree."""
    batch.out_cache_loc = self.cache_slots
    if self.prefix_lens_cpu is not None:
        batch.seq_lens_cpu = self.prefix_lens_cpu
    return super().prepare_for_verify(batch, *args, **kwargs)
'''


def apply(tree: Tree) -> None:
    tree.find_class("DFlashWorkerV2").add_attribute(FLAG)
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    branch = BRANCH.format(batch=batch_parameter(forward))
    forward.insert_after("verify_input = DFlashVerifyInput(...)", branch)

    verify_input = tree.find_class("DDTreeVerifyInput")
    verify_input.add_member(FIELDS)
    verify_input.add_method(PREPARE)
