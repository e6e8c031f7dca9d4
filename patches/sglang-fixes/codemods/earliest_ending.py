"""End a reply at the first token of a verify step at which plain decoding would."""

from patchkit.codemods import Tree

from .names import PACKAGE


def apply(tree: Tree) -> None:
    check = tree.find_function("Req.update_finish_state", file="srt/managers/*")
    check.add_decorator("at_the_earliest_ending")
    check.import_from(f"{PACKAGE}.endings", "at_the_earliest_ending")
