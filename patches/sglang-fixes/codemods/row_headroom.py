"""Make each row of the request-to-token table long enough for all that DFlash reserves."""

from patchkit.codemods import Tree

# A plain server has 4 spare columns, and a speculative one a block more.
SECOND_BLOCK = """
# A step reserves two blocks past a request's length.
extra += extra - 4
"""


def apply(tree: Tree) -> None:
    sizing = tree.find_function("get_req_to_token_extra_context_len")
    sizing.insert_after("extra = 4 + ...", SECOND_BLOCK)
