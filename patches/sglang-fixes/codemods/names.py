"""Names that several codemods write into SGLang's code."""

from patchkit.codemods import Tree

PACKAGE = "sglang.srt.speculative.fixes"


def slots_of_req(tree: Tree) -> str:
    """What holds the recurrent slots of `req`: itself, or from 0.5.19 its KV record."""
    moved = tree.search("req.kv.mamba_next_track_idx", file="srt/managers/schedule_batch.py")
    return "req.kv" if moved else "req"
