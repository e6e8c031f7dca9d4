"""Tiny random target models, one for each kind of attention that a tree must get right.

After changing a weight or a shape, check that the planted faults in tests/ddtree/server still
fail: a model with weak attention gives the right tokens under a wrong mask.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

SPECIAL = [
    "<|end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<|MASK|>",
]
VOCAB = 320
END_ID = VOCAB - len(SPECIAL)
ROPE = {"rope_type": "default", "rope_theta": 1e6}
WINDOW = 6  # Shorter than a draft block, so that deep nodes lose sight of their own ancestors.


def shape(device: str) -> dict[str, Any]:
    """Sizes that split over two ranks. GPU attention backends want heads of 128."""
    head = 32 if device == "cpu" else 128
    return {
        "hidden_size": 2 * head,
        "intermediate_size": 4 * head,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": head,
    }


def _text_config(device: str) -> dict[str, Any]:
    return shape(device) | {
        "vocab_size": VOCAB,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "eos_token_id": END_ID,
    }


def _randomize(model: hf.PreTrainedModel, **gains: float) -> hf.PreTrainedModel:
    """The last token mostly picks the next; `gains` set how often earlier ones overrule it.

    Too high and no drafter can be fitted; too low and a wrong mask or state goes unnoticed.
    """
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            nn.init.normal_(weight)
        elif "A_log" in name:
            nn.init.constant_(weight, -3.0)  # Slow decay: a wrong state must reach the output.
        elif "q_norm" in name:
            weight.data += 2.0  # Sharp attention: so must a wrong mask or position.
        elif "bias" in name or "sinks" in name:
            nn.init.zeros_(weight)
        elif weight.ndim > 1:
            gain = gains.get(name.split(".")[-2], 1.0)
            inputs = weight.shape[1] if "experts" in name else weight[0].numel()
            nn.init.normal_(weight, std=gain * inputs**-0.5)
    with torch.no_grad():
        model.lm_head.weight[END_ID:] = 0  # Greedy decoding never emits a special token.
    return model.eval().requires_grad_(False)


def dense(device: str) -> hf.PreTrainedModel:
    config = hf.Qwen3Config(**_text_config(device), num_hidden_layers=3, rope_parameters=ROPE)
    return _randomize(hf.Qwen3ForCausalLM(config), o_proj=0.3)


def hybrid(device: str) -> hf.PreTrainedModel:
    """Qwen3.5: gated-delta-net layers between attention layers."""
    text = _text_config(device)
    sections = [part * text["head_dim"] // 32 for part in (3, 3, 2)]
    text |= {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": text["head_dim"],
        "linear_value_head_dim": text["head_dim"],
        "partial_rotary_factor": 0.5,  # Here: SGLang ignores the one inside rope_parameters.
        "rope_parameters": ROPE | {"mrope_section": sections, "mrope_interleaved": True},
    }
    vision = {  # Never run, but SGLang loads Qwen3.5 only as a vision-language model.
        "depth": 1,
        "hidden_size": text["head_dim"],
        "intermediate_size": text["head_dim"],
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [],
    }
    config = hf.Qwen3_5Config(
        text_config=text,
        vision_config=vision,
        vision_start_token_id=END_ID + 1,
        vision_end_token_id=END_ID + 2,
        image_token_id=END_ID + 3,
        video_token_id=END_ID + 4,
    )
    config.text_config.full_attention_interval = 2  # SGLang reads this, not layer_types.
    return _randomize(hf.Qwen3_5ForConditionalGeneration(config), o_proj=0.6, out_proj=0.15)


def sliding(device: str) -> hf.PreTrainedModel:
    """gpt-oss: the one sliding-window architecture that DFlash serves in every release."""
    config = hf.GptOssConfig(
        **_text_config(device),
        num_hidden_layers=3,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        sliding_window=WINDOW,
        num_local_experts=2,
        num_experts_per_tok=2,  # All of them, so that no near-tie in the router flips a token.
        rope_parameters=ROPE,
        swiglu_limit=7.0,
    )
    return _randomize(hf.GptOssForCausalLM(config), q_proj=2.0, o_proj=0.2, experts=0.7)


KINDS = {"dense": dense, "hybrid": hybrid, "sliding": sliding}


def save(model: hf.PreTrainedModel, folder: Path) -> None:
    """Write the model, with a tokenizer in which the word `t17` is token 17."""
    model.save_pretrained(folder)
    words = [f"t{i}" for i in range(END_ID)] + SPECIAL
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIAL[0])
    wrapped.save_pretrained(folder)
    if not hasattr(model.config, "vision_config"):
        return
    # SGLang loads a vision-language model's processor even with --skip-tokenizer-init.
    for file, key, kind in [
        ("preprocessor_config.json", "image_processor_type", "Qwen2VLImageProcessor"),
        ("video_preprocessor_config.json", "video_processor_type", "Qwen3VLVideoProcessor"),
    ]:
        (folder / file).write_text(json.dumps({key: kind, "processor_class": "Qwen3VLProcessor"}))
