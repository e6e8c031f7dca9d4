"""Give the walk whole rows of the target's logits."""

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2


def gather_logits(worker: DFlashWorkerV2, output: LogitsProcessorOutput) -> None:
    """DFlash has the forward pass leave each rank its shard of the vocabulary."""
    processor, layout = worker._target_logits_processor, output.next_token_logits_layout
    if processor is not None and layout is not None and layout.kind == "vocab":
        processor.materialize_deferred_logits(output)
    output.gather_vocab_shard()
