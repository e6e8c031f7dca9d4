"""Let the first DFlash worker verify a tree in place of its chain."""

from patchkit.codemods import Tree

BUILD = '''
def _build_ddtree_verify_input(
    self,
    batch: ScheduleBatch,
    draft_hidden: torch.Tensor,
    lm_head,
    root_tokens: torch.Tensor,
) -> DDTreeVerifyInput:
    """Turn the drafted block into a tree, ready for the target's verify pass."""
    draft = self.draft_tree(batch, draft_hidden[:, 1:, :], lm_head, root_tokens)
    verify_input = DDTreeVerifyInput.from_draft(draft)
    # This allocates a KV slot for each node, and clears the mask.
    verify_input.prepare_for_verify(batch, self.page_size, build_custom_mask=False)
    verify_input.custom_mask = draft.custom_mask
    return verify_input
'''

BRANCH = """
if self.verifies_trees:
    batch.spec_info = self._build_ddtree_verify_input(
        batch, draft_hidden, lm_head, block_ids[:, 0]
    )
    batch.forward_mode = ForwardMode.TARGET_VERIFY
    batch.return_hidden_states = False
    return
"""

ACCEPT = """
if self.verifies_trees:
    self.accept_path(batch, verify_input, logits_output)
"""

COMMIT = """
if self.verifies_trees:
    self.commit_path(batch, logits_output, commit_lens)
    # The stock commit would take the recurrent state by count, not by node.
    need_mamba_verify_commit = False
    if logger.isEnabledFor(logging.DEBUG):
        # Reading the counters synchronizes with the GPU.
        logger.debug("DDTREE totals: %s", self.ddtree_report.as_dict())
"""


def apply(tree: Tree) -> None:
    worker = tree.find_class("DFlashWorker")
    worker.import_from("sglang.srt.speculative.dflash_info", "DDTreeVerifyInput")
    worker.add_attribute("verifies_trees = False  # True in DDTreeWorker.")
    worker.add_method(BUILD, after="_prepare_for_speculative_decoding")

    draft = tree.find_function("DFlashWorker._prepare_for_speculative_decoding")
    draft.replace("batch.has_grammar", "__old__ and not self.verifies_trees")
    draft.insert_before("draft_next = ...", BRANCH)

    step = tree.find_function("DFlashWorker.forward_batch_generation")
    step.replace("getattr(batch, 'return_logprob', False)", "__old__ and not self.verifies_trees")
    step.insert_after("logits_output, can_run_cuda_graph = ...", ACCEPT)
    step.insert_before("if need_mamba_verify_commit: ...", COMMIT)
