"""Whether a model has recurrent layers, from its config alone.

SGLang's own test is a property of ModelRunner, and no runner exists yet.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig


def is_recurrent(model: ModelConfig) -> bool:
    from sglang.srt.configs.linear_attn_model_registry import get_linear_attn_config

    # These configs share no base class. The runner sizes its pool by this property.
    outer = model.hf_config
    configs = (outer, outer.get_text_config(), vars(outer).get("llm_config"))
    if any(hasattr(type(config), "mamba2_cache_params") for config in configs):
        return True
    return get_linear_attn_config(outer) is not None
