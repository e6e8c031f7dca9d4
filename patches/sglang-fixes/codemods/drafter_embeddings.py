"""Scale the block's embeddings as the drafter's config asks."""

from patchkit.codemods import Tree

from .names import PACKAGE

SCALE = """
noise_embedding = drafter_config.scale_embeddings(
    noise_embedding, embed_module, self.draft_model.config
)
"""


def apply(tree: Tree) -> None:
    embed = "noise_embedding = embed_module(block_ids)"
    draft = tree.find_function(containing=embed, file="srt/speculative/dflash_worker*.py")
    draft.insert_after(embed, SCALE)
    draft.import_from(PACKAGE, "drafter_config")
