"""Give a tree the FlashInfer plan that never waits for the device, on EAGLE's terms."""

from patchkit.codemods import Tree

IS_EAGLE = "spec_info.spec_input_type == SpecInputType.EAGLE_VERIFY"


def apply(tree: Tree) -> None:
    backend = "*/flashinfer_backend.py"
    capture = tree.find_function(
        "FlashInferAttnBackend.init_forward_metadata_out_graph", file=backend
    )
    capture.replace(IS_EAGLE, '__old__ or getattr(self, "ddtree_needs_mask", False)')
    plan = tree.find_function("FlashInferIndicesUpdaterPrefill.call_begin_forward", file=backend)
    plan.replace(IS_EAGLE, "__old__ or use_custom_mask is not None")
