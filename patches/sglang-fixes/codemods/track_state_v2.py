"""Point each verify step at the slots where the radix cache wants its next checkpoint."""

from patchkit.codemods import Tree

TRACK = """
if not batch.forward_mode.is_idle():
    from sglang.srt.speculative import spec_utils

    spec_utils.prepare_mamba_track_for_verify(batch)
"""


def apply(tree: Tree) -> None:
    prepare = tree.find_function("DFlashVerifyInput.prepare_for_verify")
    prepare.insert_before("verify_forward_batch = ForwardBatch.init_new(...)", TRACK)
