"""Let the Triton backend count a sliding window by a node's depth."""

from patchkit.codemods import Tree

from .names import PACKAGE

FIELD = """
# Set by DDTree on the backends that verify trees of a sliding-window model.
tree_window: Optional[DepthWindow] = None
"""
MASK = """
custom_mask = self.forward_metadata.custom_mask
mask_indptr = self.forward_metadata.mask_indptr
"""
WINDOW = """
tree_window = self.tree_window if sliding_window_size > 0 else None
if tree_window is not None:
    # The kernel's window goes by a node's index. This mask goes by its depth.
    custom_mask, mask_indptr = tree_window.buffers()
    sliding_window_size, window_kv_offsets = -1, None
"""


def apply(tree: Tree) -> None:
    backend = tree.find_class("TritonAttnBackend", file="srt/*/triton_backend.py")
    backend.add_attribute(FIELD)
    backend.import_from(f"{PACKAGE}.window", "DepthWindow", typing_only=True)

    extend = tree.find_function("TritonAttnBackend.forward_extend", file=backend.path)
    kernel = "self._forward_extend_kernel"
    if not extend.count(kernel):
        kernel = "self.extend_attention_fwd"
    has_locals = extend.count("custom_mask, mask_indptr = ...")
    call = f"{kernel}(..., window_kv_offsets=window_kv_offsets)"
    extend.insert_before(call, WINDOW if has_locals else MASK + WINDOW.lstrip())
    if not has_locals:
        for name in ("custom_mask", "mask_indptr"):
            extend.replace(f"self.forward_metadata.{name}", name, inside=call)
    extend.add_item(call, "skip_prefix_custom_mask=tree_window is None")
