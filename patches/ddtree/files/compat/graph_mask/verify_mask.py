"""The attention mask of the Triton and FlashAttention backends' CUDA graphs."""

from typing import Any

import msgspec
import torch


def set_graph_mask(backend: Any, mask: torch.Tensor) -> None:
    backend._verify_mask = msgspec.structs.replace(backend._verify_mask, buffer=mask)
