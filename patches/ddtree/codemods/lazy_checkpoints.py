"""Refuse `extra_buffer_lazy` for DDTREE in the release that refuses it for DFLASH."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    check = tree.find_function("ServerArgs._validate_mamba_extra_buffer")
    check.replace('algo != "DFLASH"', 'algo not in ("DFLASH", "DDTREE")')
