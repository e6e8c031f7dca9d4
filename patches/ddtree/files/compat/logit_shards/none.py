"""Give the walk whole rows of the target's logits."""

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2


def gather_logits(worker: DFlashWorkerV2, output: LogitsProcessorOutput) -> None:
    """Nothing to do: the forward pass has gathered them."""
