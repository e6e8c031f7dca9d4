"""Let a tree be built from the logits that the drafter's CUDA graph computes anyway."""

from patchkit.codemods import Tree

FIELD = """
# DDTree only: [rows, padded vocabulary shard]. Batches that fit keep logits here.
kept_logits: Optional[torch.Tensor] = None
"""
KEEP = """
kept = None
if self.kept_logits is not None and len(hs) <= len(self.kept_logits):
    kept = self.kept_logits[: len(hs), : self.num_org]
logits = torch.matmul(hs, self.weight[: self.num_org].T, out=kept)
"""


def apply(tree: Tree) -> None:
    head = tree.find_class("_DflashDraftSampler", file="*/dflash_worker_v2.py")
    head.replace_statement("logits = torch.matmul(hs, self.weight[: self.num_org].T)", KEEP)
    head.add_attribute(FIELD)
