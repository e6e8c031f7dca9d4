"""Add DDTree's flags where SGLang makes its parser from annotated fields."""

from patchkit.codemods import Tree

from .arguments import FLAGS


def apply(tree: Tree) -> None:
    add_fields(tree)


def add_fields(tree: Tree, *metadata: str) -> None:
    code = ""
    for flag in FLAGS:
        items = "".join(f"    {item},\n" for item in (flag.kind, flag.help_literal, *metadata))
        code += f"{flag.field}: A[\n{items}] = {flag.default}\n"
    fields = tree.find_module("*.speculative_dflash_block_size", file="srt/*arg*")
    fields.insert_after("speculative_dflash_block_size: A[...] = None", code)
