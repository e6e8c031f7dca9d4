"""Add DDTree's refusals of requests to DFlash's."""

from patchkit.codemods import Tree

DFLASH_CHECK = "error_msg = validate_dflash_request(...)"
DDTREE_CHECK = """
if self.spec_algorithm.is_ddtree():
    from sglang.srt.speculative.ddtree.requests import (
        validate_ddtree_request,
    )

    grammar_backend = self.server_args.grammar_backend
    error_msg = validate_ddtree_request(req, grammar_backend) or error_msg
"""


def apply(tree: Tree) -> None:
    add_check(tree, DDTREE_CHECK)


def add_check(tree: Tree, code: str) -> None:
    admit = tree.find_function(containing=DFLASH_CHECK)
    admit.insert_after(DFLASH_CHECK, code)
