"""The first worker's codemods, before and after."""

import ast

import pytest

from patches.ddtree.codemods import (
    inputs,
    runner_v1,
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


def in_order(code, *parts):
    places = [code.index(part) for part in parts]
    return places == sorted(places)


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
        logits_output, can_run_cuda_graph = target()
        commit_lens = commit_chain()
        if need_mamba_verify_commit:
            commit_by_count()
"""


def test_the_worker_branches_after_the_draft_and_wraps_the_stock_commit():
    tree = applied(worker_v1, WORKER)
    draft = tree.find_function("DFlashWorker._prepare_for_speculative_decoding").code
    assert in_order(
        draft,
        "not self.verifies_trees",
        "= draft()",
        "self._build_ddtree_verify_input(",
        "return",
        "= chain(",
    )
    step = tree.find_function("DFlashWorker.forward_batch_generation").code
    assert in_order(
        step,
        "and not self.verifies_trees",
        "= target()",
        "self.accept_path(",
        "commit_chain()",
        "self.commit_path(",
        "need_mamba_verify_commit = False",
        "commit_by_count()",
    )


def test_a_worker_that_commits_recurrent_state_elsewhere_does_not_fit():
    with pytest.raises(DoesNotFit, match="need_mamba_verify_commit"):
        applied(worker_v1, WORKER.replace("if need_mamba_verify_commit", "if hybrid"))


RUNNER = """
class ModelRunner:
    def init_attention_backend(self): ...
    def kernel_warmup(self): ...
    def init_device_graphs(self): ...

class ModelRunnerKVCacheMixin:
    def _profile_available_bytes(self):
        return self.handle_max_mamba_cache(rest_memory)

    def _init_pools(self):
        extra_max_context_len = 4
        max_spec_draft_tokens = 17
        self.req_to_token_pool = HybridReqToTokenPool(
            speculative_num_draft_tokens=max_spec_draft_tokens,
        )

class ScheduleBatch:
    def new_tokens_required_next_decode(self):
        spec_tokens = server_args.speculative_num_draft_tokens
        return spec_tokens
"""


def test_everything_that_the_runner_sizes_by_width_goes_through_the_schedule():
    code = applied(runner_v1, RUNNER).read("sample.py")
    for name in ("init_attention_backend", "kernel_warmup"):
        assert f"@at_narrowest_width\n    def {name}(" in code
    assert "return size_state_pool(self, rest_memory)" in code
    assert "@for_each_tier\n    def init_device_graphs(" in code
    assert in_order(code, "pool_width = node_state_width(", "draft_tokens=pool_width")
    assert in_order(code, "extra_max_context_len = 4", "extra_max_context_len += ", "HybridReq")
    assert in_order(code, "spec_tokens = server_args", "= slots_to_reserve(", "return spec_tokens")
