"""Point each verify step at the slots where the radix cache wants its next checkpoint."""

from patchkit.codemods import Tree

TRACK = "prepare_mamba_track_for_verify"


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    batch = forward.node.args.args[1].arg  # 0.5.14 has another name for it.
    forward.insert_before("verify_input = DFlashVerifyInput(...)", f"{TRACK}({batch})")
    forward.import_from("sglang.srt.speculative.spec_utils", TRACK)
