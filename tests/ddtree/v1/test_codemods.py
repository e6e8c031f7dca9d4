"""The first worker's codemods, before and after."""

import ast

import pytest

from patches.ddtree.codemods import (
    inputs,
    server_info,
    tree_mask,
    worker_v1,
)
from patchkit.codemods import assert_codemod, sample_tree
from patchkit.errors import DoesNotFit


def applied(codemod, sample):
    tree = sample_tree(sample)
    codemod.apply(tree)
    return tree


POLICY = """
from __future__ import annotations

class AttentionBackend:
    name = None

    def forward(self): ...

def resolve_dflash_verify_mask_policy(attn_backend):
    return "stock", False
"""


def test_a_trees_backend_overrules_the_mask_policy_and_any_other_keeps_it():
    path, namespace = "srt/layers/base_attn_backend.py", {}
    exec(applied(tree_mask, {path: POLICY}).read(path), namespace)
    policy, backend = (
        namespace["resolve_dflash_verify_mask_policy"],
        namespace["AttentionBackend"](),
    )
    assert policy(backend) == ("stock", False)
    backend.needs_tree_mask = True
    assert policy(backend) == ("AttentionBackend", True)


@pytest.mark.parametrize(
    ("owner", "scheduler", "state"),
    [("Scheduler", "self", "ret"), ("InternalState", "self.scheduler", "state")],
)
def test_the_counters_join_the_reply_wherever_it_is_built(owner, scheduler, state):
    head = f"class {owner}:\n    def get_internal_state(self):\n        {state} = {{}}\n"
    added = (
        f"        if {scheduler}.spec_algorithm.is_ddtree():\n"
        f'            {state}["ddtree"] = {scheduler}.draft_worker.ddtree_report.as_dict()\n'
    )
    tail = f"        return GetInternalStateReqOutput(internal_state={state})\n"
    path = "srt/managers/sample.py"
    assert_codemod(server_info.apply, before={path: head + tail}, after={path: head + added + tail})


def test_both_inputs_carry_parents_depths_and_positions():
    tree = applied(inputs, "class DFlashVerifyInput:\n    positions: int\n")

    def fields(name):
        body = tree.find_class(name).node.body
        return {node.target.id for node in body if isinstance(node, ast.AnnAssign)}

    wanted = {"parents", "depths", "positions"}
    assert wanted <= fields("DDTreeDraftInput")
    assert wanted <= fields("DDTreeVerifyInput") | fields("DFlashVerifyInput")


WORKER = """
class DFlashWorker:
    def __init__(self):
        pass

    def _prepare_for_speculative_decoding(self, batch):
        if batch.has_grammar:
            refuse()
        draft_hidden = draft()
        draft_next = chain(draft_hidden)

    def forward_batch_generation(self, batch):
        if getattr(batch, "return_logprob", False):
            refuse()
        self._prepare_for_speculative_decoding(batch)
        logits_output, can_run_cuda_graph = target()
        commit_lens = commit_chain()
        if need_mamba_verify_commit:
            commit_by_count()
"""


def test_a_worker_that_commits_recurrent_state_elsewhere_does_not_fit():
    with pytest.raises(DoesNotFit, match="need_mamba_verify_commit"):
        applied(worker_v1, WORKER.replace("if need_mamba_verify_commit", "if hybrid"))
