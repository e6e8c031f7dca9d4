"""Keep the radix cache right when the end of a grammar drops the last tokens of a step."""

from patchkit.codemods import Tree

from .names import slots_of_req

CUT = """
if len(accept_tokens) < accept_lens[i] and req.grammar is not None:
    # Checkpoints are placed by this count.
    dropped = accept_lens[i] - len(accept_tokens)
    result.num_correct_drafts_per_req_cpu[i] -= dropped
    spare = {slots}.mamba_ping_pong_track_buffer
    if self.tree_cache.supports_mamba() and (spare is None or len(spare) < 2):
        # The one state that it has may include the dropped tokens.
        req.skip_radix_cache_insert = True
"""


def apply(tree: Tree) -> None:
    resolve = tree.find_function("*._resolve_spec_v2_tokens", file="srt/managers/*")
    cut = CUT.format(slots=slots_of_req(tree))
    resolve.insert_before("predict_tokens.append(accept_tokens)", cut)
