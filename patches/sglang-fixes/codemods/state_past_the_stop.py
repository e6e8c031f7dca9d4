"""Do not cache a recurrent state that has run past a stop under a key that ends there."""

from patchkit.codemods import Tree

SKIP = """
if req.finished() and req.owned_kv_len() < req.kv.kv_committed_len:
    has_checkpoints = req.kv.mamba_ping_pong_track_buffer is not None
    if self.tree_cache.supports_mamba() and not has_checkpoints:
        req.skip_radix_cache_insert = True
"""


def apply(tree: Tree) -> None:
    tree.find_function("*._handle_finish_state_updated_req", file="srt/managers/*").prepend(SKIP)
