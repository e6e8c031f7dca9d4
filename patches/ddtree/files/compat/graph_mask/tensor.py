"""The attention mask of the Triton and FlashAttention backends' CUDA graphs."""

from typing import Any

import torch


def set_graph_mask(backend: Any, mask: torch.Tensor) -> None:
    backend.cuda_graph_custom_mask = mask
