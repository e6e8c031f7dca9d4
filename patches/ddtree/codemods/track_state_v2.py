"""Point DDTree's steps at the slots where the radix cache wants its next checkpoint."""

from patchkit.codemods import Tree

from .editing import batch_parameter

TRACK = """
if self.model_runner.spec_algorithm.is_ddtree():
    from sglang.srt.speculative.spec_utils import prepare_mamba_track_for_verify

    prepare_mamba_track_for_verify({batch})
"""


def apply(tree: Tree) -> None:
    forward = tree.find_function("DFlashWorkerV2.forward_batch_generation")
    build = "verify_input = DFlashVerifyInput(...)"
    forward.insert_before(build, TRACK.format(batch=batch_parameter(forward)))
