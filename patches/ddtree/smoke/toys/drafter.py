"""A one-layer DFlash drafter, half fitted to any target.

A random drafter is never accepted and a perfect one never leaves the chain. Either would hide
every fault in the tree, so the second and third guesses of this one are often the right ones.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.qwen3 import modeling_qwen3 as qwen3

BLOCK = 8
FEATURE_LAYERS = [0, 1]  # Target layers whose output the drafter reads.
ROWS = 48  # Blocks in a training step.
RIVALS = 1024  # Random tokens that stand for the rest of a large vocabulary in the loss.


class Drafter(nn.Module):
    """A block [token, MASK, ...] attends to itself and to the target's features before it."""

    def __init__(self, target: hf.PreTrainedModel, shape: dict[str, Any]) -> None:
        super().__init__()
        text = target.config.get_text_config()
        hidden = text.hidden_size
        self.mask_id = text.vocab_size - 1
        self.config = hf.Qwen3Config(
            **shape | {"hidden_size": hidden},
            vocab_size=text.vocab_size,
            max_position_embeddings=text.max_position_embeddings,
            num_hidden_layers=1,
            num_target_layers=text.num_hidden_layers,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            architectures=["DFlashDraftModel"],
            block_size=BLOCK,
            dflash_config={"mask_token_id": self.mask_id, "target_layer_ids": FEATURE_LAYERS},
        )
        self.fc = nn.Linear(len(FEATURE_LAYERS) * hidden, hidden, bias=False)
        self.hidden_norm, self.norm = qwen3.Qwen3RMSNorm(hidden), qwen3.Qwen3RMSNorm(hidden)
        self.layers = nn.ModuleList([qwen3.Qwen3DecoderLayer(self.config, 0)])
        self.rope = qwen3.Qwen3RotaryEmbedding(self.config)

    def forward(self, features: Tensor, blocks: Tensor, starts: Tensor) -> Tensor:
        """Many blocks of each sequence at once, which share the work on its features.

        features: [sequences, length, ...]; blocks: [sequences, len(starts) * BLOCK, hidden].
        """
        layer = self.layers[0]
        attn = layer.self_attn
        length, count = features.shape[1], blocks.shape[1]
        x = torch.cat([self.hidden_norm(self.fc(features)), layer.input_layernorm(blocks)], 1)
        q, k, v = (
            proj(x).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
            for proj in (attn.q_proj, attn.k_proj, attn.v_proj)
        )
        context, slots = torch.arange(length), torch.arange(count)
        owner = slots // BLOCK
        positions = torch.cat([context, starts[owner] + slots % BLOCK])
        cos, sin = self.rope(x, positions[None])
        q, k = qwen3.apply_rotary_pos_emb(attn.q_norm(q), attn.k_norm(k), cos, sin)
        sees = torch.cat([context < starts[owner, None], owner == owner[:, None]], 1)
        mixed = F.scaled_dot_product_attention(q[:, :, length:], k, v, sees, enable_gqa=True)
        blocks = blocks + attn.o_proj(mixed.transpose(1, 2).flatten(2))
        return self.norm(blocks + layer.mlp(layer.post_attention_layernorm(blocks)))

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        self.config.dtype = dtype
        self.config.save_pretrained(folder)
        save_file(self.to(dtype).state_dict(), folder / "model.safetensors")


@dataclass(frozen=True)
class Lessons:
    """What the target said, and its features on the way."""

    ids: Tensor  # [sequences, length]
    features: Tensor  # [sequences, length, layers * hidden]
    decoys: Tensor  # Like ids: the token to rank first, which need not be the true one.
    prompt_length: int

    @staticmethod
    def joined(parts: list[Lessons]) -> Lessons:
        return Lessons(
            torch.cat([part.ids for part in parts]),
            torch.cat([part.features for part in parts]),
            torch.cat([part.decoys for part in parts]),
            min(part.prompt_length for part in parts),
        )


def take_lessons(
    target: hf.PreTrainedModel, prompts: Tensor, new_tokens: int, decoy_share: float
) -> Lessons:
    """Run the target greedily. Decoys keep a drafter that learns by heart from being perfect."""
    ids = target.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=[],
        pad_token_id=0,
    )
    states = target(ids, output_hidden_states=True).hidden_states
    features = torch.cat([states[i + 1] for i in FEATURE_LAYERS], -1).float()
    others = ids.flatten()[torch.randint(ids.numel(), ids.shape)]
    decoys = torch.where(torch.rand(ids.shape) < decoy_share, others, ids)
    return Lessons(ids, features, decoys, prompts.shape[1])


def fit(drafter: Drafter, target: hf.PreTrainedModel, lessons: Lessons, steps: int) -> None:
    embed = target.get_input_embeddings().weight
    head = target.get_output_embeddings().weight
    sequences, length = lessons.ids.shape
    said = lessons.ids.unique()
    per_step = min(sequences, 12)
    optimizer = torch.optim.AdamW(drafter.parameters(), fused=True)
    rate = 0.64 / embed.shape[1]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    near_first = 0.7 ** torch.arange(BLOCK - 1)
    for _ in range(steps):
        rows = torch.randperm(sequences)[:per_step]
        starts = torch.randint(lessons.prompt_length, length - BLOCK + 1, (ROWS // per_step,))
        spans = starts[:, None] + torch.arange(BLOCK)
        truth, decoys = lessons.ids[rows][:, spans], lessons.decoys[rows][:, spans]
        blocks = F.pad(truth[..., :1], (0, BLOCK - 1), value=drafter.mask_id).flatten(1)
        hidden = drafter(lessons.features[rows], embed[blocks].float(), starts)
        tokens = torch.cat([said, torch.randperm(len(head))[:RIVALS]]).unique()
        logits = hidden.unflatten(1, (-1, BLOCK))[:, :, 1:] @ head[tokens].float().T
        wanted = torch.searchsorted(tokens, torch.stack([truth, decoys], -1)[:, :, 1:].contiguous())
        likelihood = logits.log_softmax(-1).gather(-1, wanted) @ torch.tensor([0.35, 0.65])
        optimizer.zero_grad()
        (-likelihood * near_first).mean().backward()
        optimizer.step()
        schedule.step()
