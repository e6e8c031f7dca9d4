"""Add DDTree's flags where SGLang makes its parser from annotated fields."""

from patchkit.codemods import Tree

from .names import PACKAGE

FLAGS = (
    ("budget", "int", "BUDGET_HELP", "63"),
    ("topk_cap", "Optional[int]", "TOPK_CAP_HELP", "None"),
    ("schedule", "str", "SCHEDULE_HELP", '"auto"'),
    ("attention_backend", "Optional[str]", "BACKEND_HELP", "None"),
    ("state_per_node", "bool", "STATE_PER_NODE_HELP", "False"),
    ("allow_hybrid_unsafe", "bool", "UNSAFE_HELP", "False"),
)


def apply(tree: Tree) -> None:
    add_fields(tree)


def add_fields(tree: Tree, *metadata: str) -> None:
    code = ""
    for name, kind, help_text, default in FLAGS:
        items = "".join(f"    {item},\n" for item in (kind, f"ddtree_flags.{help_text}", *metadata))
        code += f"speculative_ddtree_{name}: A[\n{items}] = {default}\n"
    fields = tree.find_module("*.speculative_dflash_block_size", file="srt/*arg*")
    fields.insert_after("speculative_dflash_block_size: A[...] = None", code)
    fields.import_from(PACKAGE, "flags as ddtree_flags")
