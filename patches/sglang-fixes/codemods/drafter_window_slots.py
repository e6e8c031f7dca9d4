"""Keep Triton from looking up the drafter's slots in the target's sliding-window pool."""

from patchkit.codemods import Tree

from .names import PACKAGE

OWN_SLOTS = """
if drafter_window.is_sliding_drafter(model_runner):
    # Only used to translate slots, and the drafter has no sliding-window pool.
    self.token_to_kv_pool_allocator = None
"""


def apply(tree: Tree) -> None:
    backend = tree.find_function("TritonAttnBackend.__init__")
    backend.insert_after("self.token_to_kv_pool_allocator = ...", OWN_SLOTS)
    backend.import_from(PACKAGE, "drafter_window")
