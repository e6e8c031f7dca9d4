"""SGLang's reader of Hugging Face configs."""

from sglang.srt.utils.hf_transformers.config import get_config

__all__ = ["get_config"]
