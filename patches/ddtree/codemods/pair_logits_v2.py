"""Let a tree be built from the logits that a DFlash2 drafter's CUDA graph computes anyway."""

from patchkit.codemods import Tree

FIELD = """
# DDTree only: where a DFlash2 drafter is to leave this many rows of logits.
draft_logits_buffer: Optional[Callable[[int], Optional[torch.Tensor]]] = None
"""
KEEP = """
buffer = getattr(lm_head, "draft_logits_buffer", None)
kept = buffer(len(hidden)) if buffer is not None else None
return torch.matmul({hidden}, weight[:num_org].T, out=kept)
"""


def apply(tree: Tree) -> None:
    project = tree.find_function("_project_candidate_logits", file="srt/*/dflash*.py")
    hidden = "h" if project.count("h = hidden.to(weight.dtype)") else "hidden.to(weight.dtype)"
    plain = f"return torch.matmul({hidden}, weight[:num_org].T)"
    project.replace_statement(plain, KEEP.format(hidden=hidden))

    head = tree.find_class("VocabParallelEmbedding", file="srt/layers/*")
    head.add_attribute(FIELD)
    head.import_from("typing", "Callable")
