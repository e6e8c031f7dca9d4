"""Have each DFlash step free the sliding-window KV that has left the window, as EAGLE's do."""

from patchkit.codemods import Tree

EVICT = """
batch.maybe_evict_swa()
for req in batch.reqs:
    req.decode_batch_idx += 1
"""


def apply(tree: Tree) -> None:
    if tree.exists("srt/speculative/dflash_worker.py"):
        step = tree.find_function("DFlashWorker.forward_batch_generation")
        step.insert_before("self._prepare_for_speculative_decoding(...)", EVICT)
    else:
        prepare = tree.find_function("DFlashDraftInputV2.prepare_for_decode")
        prepare.insert_after("if bs == 0: ...", EVICT)
