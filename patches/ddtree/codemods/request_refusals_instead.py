"""Put DDTree's refusals of requests in place of DFlash's, which refuses more."""

from patchkit.codemods import Tree

from .request_refusals import add_check

DDTREE_CHECK = """
if self.spec_algorithm.is_ddtree():
    from sglang.srt.speculative.ddtree.requests import (
        validate_ddtree_request,
    )

    # DDTree serves some of the requests that DFlash refuses.
    grammar_backend = self.server_args.grammar_backend
    error_msg = validate_ddtree_request(req, grammar_backend)
"""


def apply(tree: Tree) -> None:
    add_check(tree, DDTREE_CHECK)
