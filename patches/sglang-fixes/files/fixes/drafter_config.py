"""Fields of a DFlash drafter's config that SGLang drops, read as its authors read them.

A wrongly built drafter changes no output. Fewer of its tokens are accepted, so the
server is only slower. The reference is Z Lab's `dflash` package.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig

NO_WINDOW = -1
_FULL, _SLIDING = "full_attention", "sliding_attention"


def builds_stock_drafter() -> bool:
    """Whether the operator asked for the drafter as unpatched SGLang builds it."""
    return os.environ.get("SGLANG_DFLASH_STOCK_DRAFTER", "").lower() in ("1", "true")


def rope_base(config: PretrainedConfig, stock: float) -> float:
    """transformers 5 keeps the base in `rope_parameters`, wherever the file has it."""
    if builds_stock_drafter():
        return stock
    parameters = getattr(config, "rope_parameters", None) or {}
    return float(parameters.get("rope_theta", stock))


def model_window(config: PretrainedConfig) -> int | None:
    """How many earlier tokens a sliding layer sees; None if no layer slides."""
    if builds_stock_drafter() or _SLIDING not in _layer_types(config):
        return None
    window = getattr(config, "sliding_window", None)
    if window is None or window < 2:
        raise ValueError(
            f"The DFlash drafter has sliding layers, but its window is {window}. Set "
            "sliding_window to 2 or more and use_sliding_window to true in its "
            "config.json, or set SGLANG_DFLASH_STOCK_DRAFTER=1 to ignore the window."
        )
    return int(window) - 1  # The config counts the token itself, and SGLang does not.


def layer_window(config: PretrainedConfig, layer_id: int) -> int:
    window = model_window(config)
    if window is None or _layer_types(config)[layer_id] != _SLIDING:
        return NO_WINDOW
    return window


def is_causal(config: PretrainedConfig, layer_id: int, stock: bool) -> bool:
    """Sliding layers are causal and full layers are not, unless the config says."""
    if builds_stock_drafter():
        return stock
    stated = getattr(config, "is_causal", None)
    if stated is None:
        return _layer_types(config)[layer_id] == _SLIDING
    return bool(stated)


def embedding_scale(config: PretrainedConfig) -> float:
    """The factor by which the drafter wants the target's raw embeddings multiplied."""
    return number(config, "input_embedding_scale") or 1.0


def scale_embeddings(
    embeddings: torch.Tensor, embed_module: torch.nn.Module, config: PretrainedConfig
) -> torch.Tensor:
    """For releases whose worker has no embedding scale of its own."""
    scale = number(config, "input_embedding_scale")
    if scale is None:
        return embeddings
    # Gemma's embedding layer has multiplied its table by a factor already.
    return embeddings * (scale / getattr(embed_module, "embed_scale", 1.0))


def _layer_types(config: PretrainedConfig) -> list[str]:
    return getattr(config, "layer_types", None) or [_FULL] * config.num_hidden_layers


def number(config: PretrainedConfig, name: str) -> float | None:
    """A setting from `dflash_config`, or else from the top of the config."""
    section = getattr(config, "dflash_config", None) or {}
    value = section.get(name, getattr(config, name, None))
    return None if value is None or builds_stock_drafter() else float(value)
