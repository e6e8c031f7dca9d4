"""Let a tree's FlashInfer backend choose how a verify step is planned, and its buffer."""

import libcst as cst

from patchkit.codemods import Tree

from .editing import PACKAGE, add_field, add_sorted_import, edit_call

FIELD = """
# Set by DDTree on the backends that verify trees.
tree_planner: Optional[ReplayPlanner] = None
"""
CHOICE = """
begin_forward = wrapper_paged.begin_forward
if self.attn_backend.tree_planner is not None:
    begin_forward = self.attn_backend.tree_planner.plan_for(wrapper_paged)
"""
PAGE_TABLE = """
if self.tree_planner is not None and kv_indices_buf is None:
    kv_indices_buf = self.tree_planner.graph_page_table(max_bs)
"""
PLAN = "wrapper_paged.begin_forward"


def apply(tree: Tree) -> None:
    backend = tree.find_class("FlashInferAttnBackend", file="srt/*/flashinfer_backend.py")
    add_field(backend, FIELD)
    add_sorted_import(tree, backend, f"{PACKAGE}.flashinfer", "ReplayPlanner", typing_only=True)
    graphs = tree.find_function("FlashInferAttnBackend.init_cuda_graph_state", file=backend.path)
    graphs.prepend(PAGE_TABLE)

    update = "FlashInferIndicesUpdaterPrefill.call_begin_forward"
    plan = tree.find_function(update, file=backend.path)
    plan.insert_before(f"{PLAN}(..., custom_mask=use_custom_mask)", CHOICE)
    chosen = cst.Name("begin_forward")
    edit_call(tree, plan, PLAN, lambda call: call.with_changes(func=chosen), keyword="custom_mask")
