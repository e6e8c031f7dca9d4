"""Send the checkpoint of a request that has just finished to the pool's padding slot."""

from patchkit.codemods import Tree

from .names import slots_of_req

PADDING = """
for row, req in enumerate(batch.reqs):
    if {position} is None:
        # It finished after the batch was made, and its slots are no longer its own.
        batch.mamba_track_indices[row].zero_()
"""


def apply(tree: Tree) -> None:
    gather = tree.find_function("set_mamba_track_indices_from_reqs")
    position = f"{slots_of_req(tree)}.mamba_next_track_idx"
    if not gather.count(f"{position} is not None"):
        gather.replace(position, "__old__ or 0")
    gather.append(PADDING.format(position=position))
