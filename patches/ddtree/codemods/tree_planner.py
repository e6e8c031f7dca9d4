"""Let a tree's FlashInfer backend choose how a verify step is planned."""

from patchkit.codemods import Tree

from .names import PACKAGE

FIELD = """
# Set by DDTree on the backends that verify trees.
tree_planner: Optional[ReplayPlanner] = None
"""
CHOICE = """
begin_forward = wrapper_paged.begin_forward
if self.attn_backend.tree_planner is not None:
    begin_forward = self.attn_backend.tree_planner.plan_for(wrapper_paged)
"""
PLAN = "wrapper_paged.begin_forward"


def apply(tree: Tree) -> None:
    backend = tree.find_class("FlashInferAttnBackend", file="srt/*/flashinfer_backend.py")
    backend.add_attribute(FIELD)
    backend.import_from(f"{PACKAGE}.flashinfer", "ReplayPlanner", typing_only=True)

    update = "FlashInferIndicesUpdaterPrefill.call_begin_forward"
    plan = tree.find_function(update, file=backend.path)
    masked = f"{PLAN}(..., custom_mask=use_custom_mask)"
    plan.insert_before(masked, CHOICE)
    plan.replace(PLAN, "begin_forward", inside=masked)
