"""Have the first DFlash worker pass a tree's step through DDTreeWorker's four hooks."""

import ast

import libcst as cst

from patchkit.codemods import Tree

from .signatures import add_parameter

PROPOSE = """
if tree_step is not None:
    self.propose(tree_step, draft_hidden[:, 1:, :], lm_head, block_ids[:, 0])
    self.verify(tree_step)
    return
"""
ACCEPT = """
if tree_step is not None:
    self.accept(tree_step, verify_input, logits_output)
"""
COMMIT = """
if tree_step is not None:
    self.commit(tree_step, commit_lens)
    # The stock commit would take the recurrent state by count, not by node.
    need_mamba_verify_commit = False
"""
SERVED = "(\n    __old__\n    and not batch.spec_algorithm.is_ddtree()\n)"
ACCEPTED = """
# Where a tree's walk has done the accepting, with penalties and sampling: each
# request's number of correct drafts, and its bonus token.
accepted: Tuple[torch.Tensor, torch.Tensor] | None = None
"""


def apply(tree: Tree) -> None:
    draft = tree.find_function("DFlashWorker._prepare_for_speculative_decoding")
    add_parameter(draft, "tree_step=None")
    draft.replace("batch.has_grammar", "__old__ and tree_step is None")
    draft.insert_before("draft_next = ...", PROPOSE)

    step = tree.find_function("DFlashWorker.forward_batch_generation")
    add_parameter(step, "tree_step=None")
    step.add_item("self._prepare_for_speculative_decoding(...)", "tree_step")
    step.replace("getattr(batch, 'return_logprob', False)", SERVED)
    step.insert_after("logits_output, can_run_cuda_graph = ...", ACCEPT)
    step.insert_before("if need_mamba_verify_commit: ...", COMMIT)

    tree.find_class("DFlashVerifyInput").add_attribute(ACCEPTED)
    commit = tree.find_function("DFlashVerifyInput.verify")
    commit.replace_statement(
        "sampling_info = batch.sampling_info",
        "sampling_info = batch.sampling_info if self.accepted is None else None",
    )
    commit.transform(_UnlessAccepted())


class _UnlessAccepted(cst.CSTTransformer):
    """Put a branch in front of the two that accept a chain, by sampling or greedily."""

    def leave_If(self, original_node: cst.If, updated_node: cst.If) -> cst.If:
        if "is_dflash_sampling_verify_available" not in _code(original_node.test):
            return updated_node
        # Releases differ in what they call the results.
        (sample,) = ast.parse(_code(original_node.body.body[0]).strip()).body
        assert isinstance(sample, ast.Assign)
        results = ast.unparse(sample.targets[0]).strip("()")
        branch = cst.parse_statement(
            f"if self.accepted is not None:\n    {results} = self.accepted"
        )
        return cst.ensure_type(branch, cst.If).with_changes(orelse=updated_node)


def _code(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)
