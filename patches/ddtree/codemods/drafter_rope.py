"""Give the drafter the RoPE base that its config states."""

from patchkit.codemods import Tree

IMPORT = "from sglang.srt.speculative.ddtree import drafter_config"


def apply(tree: Tree) -> None:
    constructor = tree.find_function("DFlashAttention.__init__")
    constructor.replace(
        'float(getattr(config, "rope_theta", ...))', "drafter_config.rope_base(config, __old__)"
    )
    constructor.add_import(IMPORT)
