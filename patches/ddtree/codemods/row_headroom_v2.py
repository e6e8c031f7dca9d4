"""Make each row of the request-to-token table long enough for a tree at the context limit."""

from patchkit.codemods import Tree

HEADROOM = """
from sglang.srt.speculative.ddtree.memory import row_headroom

return row_headroom(extra)
"""


def apply(tree: Tree) -> None:
    extra = tree.find_function("get_req_to_token_extra_context_len")
    extra.replace_statement("return extra", HEADROOM)
