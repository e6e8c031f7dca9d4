"""Give the walk whole rows of the target's logits."""

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2


def gather_logits(worker: DFlashWorkerV2, output: LogitsProcessorOutput) -> None:
    """DFlash has the forward pass leave each rank its shard of the vocabulary."""
    processor, logits = worker._target_logits_processor, output.next_token_logits
    assert logits is not None
    if processor is not None and processor.is_deferred_shard(logits):
        output.next_token_logits = processor.finish_deferred_gather(logits)
