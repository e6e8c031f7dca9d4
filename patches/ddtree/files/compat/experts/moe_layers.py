"""Where `--enable-return-routed-experts` keeps each KV slot's experts."""

import torch

from sglang.srt.layers.moe.routed_experts_capturer import get_global_experts_capturer


def experts_by_slot() -> torch.Tensor | None:
    cache = get_global_experts_capturer().get_host_cache()
    return None if cache is None else cache.buffer
