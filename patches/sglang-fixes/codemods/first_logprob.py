"""Do not mark a first log-probability as sent for a request that has no token yet."""

from patchkit.codemods import Tree

END = "logprob_end = max(len(output_ids_), 1)"
NOTHING_YET = """
if req.is_retracted and not output_ids_:
    logprob_end = 0
"""


def apply(tree: Tree) -> None:
    tree.find_function(containing=END, file="srt/managers/*").insert_after(END, NOTHING_YET)
