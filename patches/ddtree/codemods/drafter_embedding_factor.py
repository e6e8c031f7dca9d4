"""Multiply the worker's own embedding scale by the one in the drafter's config."""

from patchkit.codemods import Tree

from .editing import PACKAGE, add_sorted_import

SCALE = """
self._noise_embed_scale *= drafter_config.embedding_scale(
    self.draft_model.config
)
"""


def apply(tree: Tree) -> None:
    stock = "self._noise_embed_scale = ... if ... else ..."
    setup = tree.find_function(containing=stock, file="srt/speculative/dflash_worker*.py")
    setup.insert_after(stock, SCALE)
    add_sorted_import(tree, setup, PACKAGE, "drafter_config")
