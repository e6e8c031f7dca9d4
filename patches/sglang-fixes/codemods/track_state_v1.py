"""Point the first worker's steps at the slots where the radix cache wants its checkpoints."""

from patchkit.codemods import Tree

FORGET = """
# These still describe the prefill, and the backend would act on them.
batch.mamba_track_indices = None
batch.mamba_track_mask = batch.mamba_track_seqlens = None
"""
SLOTS = """
if self.server_args.enable_mamba_extra_buffer():
    batch.mamba_track_indices = torch.stack(
        [
            req.mamba_ping_pong_track_buffer[req.mamba_next_track_idx]
            for req in batch.reqs
        ]
    )
"""


def apply(tree: Tree) -> None:
    step = tree.find_function("DFlashWorker.forward_batch_generation")
    step.insert_before("self._prepare_for_speculative_decoding(...)", FORGET)
    commit = tree.find_function("DFlashWorker._update_target_mamba_state_after_verify")
    commit.insert_before("if batch.mamba_track_indices is not None: ...", SLOTS)
