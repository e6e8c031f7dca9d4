"""Let the drafter sit out a reload of the target's checkpoint."""

from patchkit.codemods import Tree

KEEP = '''
def update_weights_from_disk(self, recv_req):
    """The checkpoint is the target's, and the target has loaded it."""
    return True, "Updated the target's weights. The drafter keeps its own."

update_weights_from_ipc = update_weights_from_disk
'''


def apply(tree: Tree) -> None:
    tree.find_class("DFlashWorkerV2").add_method(KEEP, after="clear_cache_pool")
