"""Count DDTREE among the algorithms that SGLang lets run beside LoRA."""

from patchkit.codemods import Tree

from .editing import add_item


def apply(tree: Tree) -> None:
    check = tree.find_function("check_lora_speculative_compatibility", file="*/lora_hook.py")
    add_item(tree, check, after='"DFLASH"', item='"DDTREE"')
