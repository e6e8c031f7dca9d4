"""Multiply the worker's own embedding scale by the one in the drafter's config."""

from patchkit.codemods import Tree

from .names import PACKAGE

SCALE = """
self._noise_embed_scale *= drafter_config.embedding_scale(
    self.draft_model.config
)
"""


def apply(tree: Tree) -> None:
    stock = "self._noise_embed_scale = ... if ... else ..."
    setup = tree.find_function(containing=stock, file="srt/speculative/dflash_worker*.py")
    setup.insert_after(stock, SCALE)
    setup.import_from(PACKAGE, "drafter_config")
