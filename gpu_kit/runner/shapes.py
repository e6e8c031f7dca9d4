"""The models whose decode steps are timed, as configs without weights, and the memory they need.

The sizes are the published ones of Qwen3-8B, Qwen3.6-27B and their DFlash drafters.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

Json = dict[str, Any]
GIB = 2**30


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
            "eos_token_id": 0,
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

    def gib_needed(self, batch: int, tokens: int, rows: int, *, tree: bool = False) -> float:
        """An estimate for a server of `batch` requests that verifies `rows` tokens of each."""
        full = self._layer_types().count("full_attention")
        kv = full * self.kv_heads * self.head_dim
        kv += len(self.draft_layers) * self.draft_heads[1] * self.draft_heads[2]
        value_heads = self.linear_heads[1] if self.linear_heads else 0
        state = (self.layers - full) * value_heads * self.linear_dim**2 * 4 * 1.02
        # SGLang keeps a state for each verified row, and one request's worth for padding.
        # A tree of up to 64 nodes keeps under 2% of one for each.
        per_row = 0.02 if tree and rows <= 64 else 1
        states = state * (batch + 1) * (rows * per_row + 1)
        logits = 3 * batch * rows * self.vocab * 4
        return self.weights_gib + (4 * kv * tokens + states + logits) / GIB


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
