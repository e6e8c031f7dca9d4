"""How SGLang plans DFLASH's verify step on FlashInfer when it replays a CUDA graph."""

from collections.abc import Callable


def host_plan() -> Callable[..., None] | None:
    """The plan that reads sequence lengths on the host, with no synchronization."""
    from sglang.srt.layers.attention.flashinfer_backend import fast_prefill_plan

    return fast_prefill_plan
