"""Count the reasoning tokens that the first worker's verify step accepts."""

from patchkit.codemods import Tree

COUNT = """
if req.require_reasoning and think_end_id is not None:
    req.update_reasoning_tokens(token_id, think_end_id)
"""


def apply(tree: Tree) -> None:
    verify = tree.find_function("DFlashVerifyInput.verify")
    verify.insert_before("max_acc = ...", "think_end_id = batch.model_config.think_end_id")
    verify.insert_after("req.output_ids.append(token_id)", COUNT)
