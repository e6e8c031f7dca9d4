"""The models whose decode steps are timed, as configs without weights.

The sizes are the published ones of Qwen3-8B, Qwen3.6-27B and their DFlash drafters.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Json = dict[str, Any]
# In the order of their ids. A tie goes to the lowest id, so that one must not end a reply.
_SPECIAL = ("unknown", "vision_start", "vision_end", "image_pad", "video_pad", "MASK", "end")
_WORDS = [f"w{number}" for number in range(293)]


@dataclass(frozen=True)
class Shape:
    name: str
    weights_gib: float  # With the drafter's.
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    draft_layers: tuple[str, ...]
    draft_intermediate: int
    linear_heads: tuple[int, int] | None = None  # Key and value heads of a hybrid model.
    linear_dim: int = 128
    draft_heads: tuple[int, int, int] = (32, 8, 128)  # Heads, KV heads and their size.
    block: int = 16
    window: int = 2048

    def toy(self) -> Shape:
        """The same architecture, small enough for Triton's interpreter."""
        return replace(
            self,
            name=f"toy-{self.name}",
            weights_gib=0,
            layers=4,
            hidden=64,
            intermediate=128,
            heads=2,
            kv_heads=1,
            head_dim=32,
            vocab=320,
            draft_intermediate=128,
            linear_dim=32,
            linear_heads=self.linear_heads and (1, 3),
            draft_layers=self.draft_layers[-2:],
            draft_heads=(2, 1, 32),
            block=4,
            window=8,
        )

    def _layer_types(self) -> list[str]:
        period = ["linear_attention"] * 3 * bool(self.linear_heads) + ["full_attention"]
        return period * (self.layers // len(period))

    def _qwen3(self) -> Json:
        return {
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "hidden_act": "silu",
            "vocab_size": self.vocab,
            "max_position_embeddings": 40960,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            "eos_token_id": _SPECIAL.index("end"),
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        }

    def target_config(self) -> Json:
        text: Json = self._qwen3() | {
            "num_hidden_layers": self.layers,
            "layer_types": self._layer_types(),
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
        }
        if not self.linear_heads:
            return text | {"architectures": ["Qwen3ForCausalLM"]}
        pairs = self.head_dim // 8  # A quarter of each head rotates.
        third = round(pairs / 3)
        mrope = {"mrope_interleaved": True, "mrope_section": [third, third, pairs - 2 * third]}
        text |= {
            "model_type": "qwen3_5_text",
            "full_attention_interval": 4,
            "attn_output_gate": True,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": self.linear_dim,
            "linear_value_head_dim": self.linear_dim,
            "linear_num_key_heads": self.linear_heads[0],
            "linear_num_value_heads": self.linear_heads[1],
            "mamba_ssm_dtype": "float32",
            "partial_rotary_factor": 0.25,
            "rope_parameters": text["rope_parameters"] | mrope | {"partial_rotary_factor": 0.25},
        }
        vision = {  # No image is sent, so it need only load.
            "model_type": "qwen3_5",
            "depth": 1,
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_heads": 2,
            "out_hidden_size": self.hidden,
            "deepstack_visual_indexes": [],
        }
        return {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "dtype": "bfloat16",
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": vision,
            "vision_start_token_id": 1,
            "vision_end_token_id": 2,
            "image_token_id": 3,
            "video_token_id": 4,
        }

    def draft_config(self) -> Json:
        count = len(self.draft_layers)
        stride = max(1, (self.layers - 4) // (count - 1))
        sliding = "sliding_attention" in self.draft_layers
        return self._qwen3() | {
            "architectures": ["DFlashDraftModel"],
            "num_hidden_layers": count,
            "num_target_layers": self.layers,
            "layer_types": list(self.draft_layers),
            "use_sliding_window": sliding,
            "sliding_window": self.window if sliding else None,
            "intermediate_size": self.draft_intermediate,
            "num_attention_heads": self.draft_heads[0],
            "num_key_value_heads": self.draft_heads[1],
            "head_dim": self.draft_heads[2],
            "block_size": self.block,
            "dflash_config": {
                "mask_token_id": 5,
                "target_layer_ids": [1 + stride * layer for layer in range(count)],
            },
        }


DENSE = Shape(
    name="qwen3-8b",
    weights_gib=17.3,
    layers=36,
    hidden=4096,
    intermediate=12288,
    heads=32,
    kv_heads=8,
    head_dim=128,
    vocab=151936,
    draft_layers=("full_attention",) * 5,
    draft_intermediate=12288,
)
HYBRID = Shape(
    name="qwen3.6-27b",
    weights_gib=54.5,
    layers=64,
    hidden=5120,
    intermediate=17408,
    heads=24,
    kv_heads=4,
    head_dim=256,
    vocab=248320,
    draft_layers=("sliding_attention",) * 4 + ("full_attention",),
    draft_intermediate=17408,
    linear_heads=(16, 48),
)


def prompt(tokens: int) -> str:
    return " ".join(_WORDS[7 * at % len(_WORDS)] for at in range(tokens))


def write_models(folder: Path, shape: Shape) -> None:
    """Write target/ and draft/. SGLang loads a vision-language model's processor in any case."""
    tokens = [*(f"<|{name}|>" for name in _SPECIAL), *_WORDS]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": tokens[0]},
    }
    files: dict[str, Json] = {
        "draft/config": shape.draft_config(),
        "target/config": shape.target_config(),
        "target/tokenizer": tokenizer,
        "target/tokenizer_config": {"tokenizer_class": "TokenizersBackend", "eos_token": "<|end|>"},
    }
    if shape.linear_heads:
        processor = {"processor_class": "Qwen3VLProcessor"}
        image = {"image_processor_type": "Qwen2VLImageProcessor"}
        video = {"video_processor_type": "Qwen3VLVideoProcessor"}
        files["target/preprocessor_config"] = processor | image
        files["target/video_preprocessor_config"] = processor | video
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(content))
