"""Give the drafter the RoPE base that its config states."""

from patchkit.codemods import Tree

from .names import PACKAGE


def apply(tree: Tree) -> None:
    constructor = tree.find_function("DFlashAttention.__init__")
    constructor.insert_after(
        "rope_theta = ...", "rope_theta = drafter_config.rope_base(config, rope_theta)"
    )
    constructor.import_from(PACKAGE, "drafter_config")
