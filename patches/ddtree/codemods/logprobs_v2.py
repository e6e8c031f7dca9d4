"""Serve `return_logprob` for a tree, through the function that EAGLE uses."""

from patchkit.codemods import Tree

from .names import batch_parameter

LOGPROBS = """
if {batch}.return_logprob:
    tokens = out_tokens.view(-1)
    rows = torch.arange(len(tokens), device=device)
    compute_spec_v2_logprobs({batch}, logits_output, tokens, rows, block_size - 1)
"""


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    batch = batch_parameter(forward)
    forward.replace("getattr(..., 'return_logprob', False)", "__old__ and not self.verifies_trees")
    forward.insert_before("if new_seq_lens is None: ...", LOGPROBS.format(batch=batch))
    module = tree.find_function("compute_spec_v2_logprobs").path.removesuffix(".py")
    forward.import_from(f"sglang.{module.replace('/', '.')}", "compute_spec_v2_logprobs")
