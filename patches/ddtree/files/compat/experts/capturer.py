"""Where `--enable-return-routed-experts` keeps each KV slot's experts."""

import torch

from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer


def experts_by_slot() -> torch.Tensor | None:
    capturer = get_global_experts_capturer()
    cache = None if capturer is None else capturer.host_cache
    return None if cache is None else cache.buffer
