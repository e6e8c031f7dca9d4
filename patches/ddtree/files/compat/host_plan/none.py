"""How SGLang plans DFLASH's verify step on FlashInfer when it replays a CUDA graph."""

from collections.abc import Callable


def host_plan() -> Callable[..., None] | None:
    """None: the host's sequence lengths can lag, so FlashInfer reads the device's."""
    return None
