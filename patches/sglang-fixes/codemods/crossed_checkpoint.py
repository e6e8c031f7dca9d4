"""Find the checkpoint that a step crosses from the lengths after it, not those before."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    commit = tree.find_function("DFlashWorkerV2._update_target_mamba_state_after_verify")
    commit.replace("batch.seq_lens", "new_lens", count=2)
    commit.insert_before("to_track_mask = ...", "new_lens = seq_lens_pre_verify + commit_lens")
