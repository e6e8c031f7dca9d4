"""The attention mask that the Triton backend's CUDA graphs read."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend


def graph_mask(backend: TritonAttnBackend) -> torch.Tensor | None:
    """None if the backend has captured no graph."""
    return backend.cuda_graph_custom_mask
