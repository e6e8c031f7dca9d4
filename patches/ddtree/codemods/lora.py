"""Count DDTREE among the algorithms that SGLang lets run beside LoRA."""

from patchkit.codemods import Tree


def apply(tree: Tree) -> None:
    check = tree.find_function("check_lora_speculative_compatibility", file="*/lora_hook.py")
    check.add_item('(..., "DFLASH", ...)', '"DDTREE"')
