"""Load weights into a DFlash drafter only when the request selects the drafter alone."""

from patchkit.codemods import Tree

FLAG = """
# Its parameters have the names of the target's first layers, and other values.
has_own_checkpoint = True
"""
SELECT = '''
def _runners_to_load(self, selector: str = "all"):
    """One set of weights cannot suit a target and a separate drafter."""
    separate = getattr(self.draft_worker, "has_own_checkpoint", False)
    if separate and selector == "all":
        selector = "target"
    return self._select_runners(selector)
'''
LOADS = (
    "update_weights_from_disk",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
    "update_weights_from_distributed",
)


def apply(tree: Tree) -> None:
    tree.find_class("DFlashWorkerV2").add_attribute(FLAG)
    select = tree.find_function("*._select_runners", file="srt/managers/*")
    owner = select.name.partition(".")[0]
    for name in LOADS:
        load = tree.find_function(f"{owner}.{name}", file=select.path)
        if load.count("self._load_into_selected_runners"):
            load = tree.find_function(f"{owner}._load_into_selected_runners", file=select.path)
        load.replace("self._select_runners", "self._runners_to_load")
    tree.find_class(owner, file=select.path).add_method(SELECT, after="_select_runners")
