"""Sampling operators in plain PyTorch. Only greedy requests are timed, so speed is no concern."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def _column(value: Tensor | float, probs: Tensor) -> Tensor:
    return torch.as_tensor(value, device=probs.device).expand(len(probs))[:, None]


def _keep_best(probs: Tensor, ranked: Tensor, count: Tensor) -> Tensor:
    """Keep each row's `count` likeliest tokens, and those that tie with the last of them."""
    least = ranked.gather(1, count.long().clamp(1, probs.shape[1]) - 1)
    kept = probs.where(probs >= least, 0)
    return kept / kept.sum(1, keepdim=True)


def top_k_renorm_prob(probs: Tensor, top_k: Tensor | int) -> Tensor:
    return _keep_best(probs, probs.sort(descending=True).values, _column(top_k, probs))


def top_p_renorm_prob(probs: Tensor, top_p: Tensor | float) -> Tensor:
    ranked = probs.sort(descending=True).values
    needed = (ranked.cumsum(1) - ranked < _column(top_p, probs)).sum(1, keepdim=True)
    return _keep_best(probs, ranked, needed)


def tree_speculative_sampling_target_only(
    *,
    predicts: Tensor,  # Out: [batch * block], the token that follows each accepted row.
    accept_index: Tensor,  # Out: [batch, block], the accepted rows.
    accept_token_num: Tensor,  # Out: [batch], accepted draft tokens.
    candidates: Tensor,  # [batch, block]; the first is already verified.
    retrive_index: Tensor,  # [batch, block]. The operator's own spelling.
    retrive_next_sibling: Tensor,
    uniform_samples: Tensor,  # [batch, block]
    uniform_samples_for_final_sampling: Tensor,  # [batch]
    target_probs: Tensor,  # [batch, block, vocabulary]
    threshold_single: float,
    threshold_acc: float,
    **_unused: object,
) -> None:
    """For DFLASH's chains: accept each draft token with the probability that the target gives it.

    The next token is drawn from the target's distribution without the token that was rejected.
    """
    if (retrive_next_sibling >= 0).any():
        raise NotImplementedError("the GPU kit's stand-in verifies chains only")
    batch, block = candidates.shape
    requests = torch.arange(batch, device=candidates.device)
    positions = torch.arange(block, device=candidates.device)
    drafted = F.pad(candidates[:, 1:], (0, 1))
    chance = target_probs.gather(2, drafted[..., None])[:, :-1, 0]
    agreed = (uniform_samples[:, :-1] < chance / threshold_acc) | (chance >= threshold_single)
    count = agreed.long().cumprod(1).sum(1)

    remaining = target_probs[requests, count]
    remaining[requests, drafted[requests, count]] *= count == block - 1
    totals = remaining.cumsum(1)
    draws = uniform_samples_for_final_sampling[:, None] * totals[:, -1:]
    drafted[requests, count] = (totals <= draws).sum(1).clamp(max=totals.shape[1] - 1)

    predicts[retrive_index.long()] = drafted.to(predicts.dtype)
    accept_index.copy_(retrive_index.where(positions <= count[:, None], -1))
    accept_token_num.copy_(count)
