"""Half fits a drafter to a target.

A random drafter is never accepted and a perfect one never leaves the chain. Either would hide
every fault in the tree, so the second and third guesses of ours are often the right ones.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers as hf
from drafters import BLOCK, FEATURE_LAYERS, Drafter
from torch import Tensor

ROWS = 48  # Blocks in a training step.
RIVALS = 1024  # Random tokens that stand for the rest of a large vocabulary in the loss.


@dataclass(frozen=True)
class Examples:
    """What the target generated, and its hidden states on the way."""

    ids: Tensor  # [sequences, length]
    features: Tensor  # [sequences, length, layers * hidden]
    decoys: Tensor  # Like ids: the token to rank first, which need not be the true one.
    prompt_length: int

    def to(self, device: str) -> Examples:
        ids, features, decoys = (each.to(device) for each in (self.ids, self.features, self.decoys))
        return Examples(ids, features, decoys, self.prompt_length)

    @staticmethod
    def joined(parts: list[Examples]) -> Examples:
        return Examples(
            torch.cat([part.ids for part in parts]),
            torch.cat([part.features for part in parts]),
            torch.cat([part.decoys for part in parts]),
            min(part.prompt_length for part in parts),
        )


def generate_examples(
    target: hf.PreTrainedModel, prompts: Tensor, new_tokens: int, decoy_share: float
) -> Examples:
    """Run the target greedily. Decoys keep a drafter that learns by heart from being perfect."""
    output = target.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=new_tokens + 1,  # The last token has no hidden states, and is dropped.
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=[],
        pad_token_id=0,
        output_hidden_states=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[:, :-1]
    steps = [torch.cat([step[i + 1] for i in FEATURE_LAYERS], -1) for step in output.hidden_states]
    others = ids.flatten()[torch.randint(ids.numel(), ids.shape)]
    decoys = torch.where(torch.rand(ids.shape) < decoy_share, others, ids)
    return Examples(ids, torch.cat(steps, 1).float(), decoys, prompts.shape[1])


def fit(drafter: Drafter, target: hf.PreTrainedModel, examples: Examples, steps: int) -> None:
    embed = target.get_input_embeddings().weight
    head = target.get_output_embeddings().weight
    sequences, length = examples.ids.shape
    said = examples.ids.unique()
    per_step = min(sequences, 8)
    optimizer = torch.optim.AdamW(drafter.parameters(), fused=True)
    rate = 0.64 / embed.shape[1]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    near_first = 0.7 ** torch.arange(BLOCK - 1)
    for _ in range(steps):
        rows = torch.randperm(sequences)[:per_step]
        starts = torch.randint(examples.prompt_length, length - BLOCK + 1, (ROWS // per_step,))
        spans = starts[:, None] + torch.arange(BLOCK)
        truth, decoys = examples.ids[rows][:, spans], examples.decoys[rows][:, spans]
        blocks = F.pad(truth[..., :1], (0, BLOCK - 1), value=drafter.mask_id).flatten(1)
        hidden = drafter(examples.features[rows], embed[blocks].float(), starts)
        hidden = hidden.unflatten(1, (-1, BLOCK))[:, :, 1:]
        tokens = torch.cat([said, torch.randperm(len(head))[:RIVALS]]).unique()
        wanted = torch.searchsorted(tokens, torch.stack([truth, decoys], -1)[:, :, 1:].contiguous())
        before = torch.searchsorted(tokens, truth[..., :-1].contiguous())
        picked = drafter.log_likelihood(hidden, head[tokens].float(), wanted, before)
        optimizer.zero_grad()
        (-(picked @ torch.tensor([0.35, 0.65])) * near_first).mean().backward()
        optimizer.step()
        schedule.step()
