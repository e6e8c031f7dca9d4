"""The LM head that DFlash runs inside the drafter's CUDA graph."""

from sglang.srt.speculative.dflash_worker_v2 import _DflashDraftSampler as DraftHead

__all__ = ["DraftHead"]
