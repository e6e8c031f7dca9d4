"""Give the drafter the RoPE base that its config states."""

from patchkit.codemods import Tree

from .editing import PACKAGE, add_sorted_import


def apply(tree: Tree) -> None:
    constructor = tree.find_function("DFlashAttention.__init__")
    constructor.insert_after(
        "rope_theta = ...", "rope_theta = drafter_config.rope_base(config, rope_theta)"
    )
    add_sorted_import(tree, constructor, PACKAGE, "drafter_config")
