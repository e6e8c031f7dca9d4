"""A batch's sampling settings, and the target's pick at every node under them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .kernels.sample import sample

# The most logits that one seeded draw takes. SGLang's sampler sorts them and copies them as
# float64, which for every node of a full batch is more memory than a server leaves free.
SEEDED_LOGITS = 1 << 24


@dataclass(frozen=True)
class Sampling:
    """One value a request in each tensor. A top-k of 1 is greedy."""

    temperatures: torch.Tensor
    top_ks: torch.Tensor
    top_ps: torch.Tensor
    min_ps: torch.Tensor
    seeds: torch.Tensor | None = None
    # Only a seeded draw reads the rest.
    positions: torch.Tensor | None = None  # [B * W] each node's
    truncates: bool = True  # Some request has a top-k, a top-p or a min-p.
    has_min_p: bool = False

    @classmethod
    def of(cls, info: Any, positions: torch.Tensor | None = None) -> Sampling | None:
        """Read SGLang's `SamplingBatchInfo`. None stands for a batch that is all greedy."""
        if info is None:
            return None
        if hasattr(info, "facts"):
            greedy, seeds = info.facts.all_greedy, info.sampling_seeds
            truncates, has_min_p = info.facts.truncates, info.facts.need_min_p
        else:
            greedy, seeds = info.is_all_greedy, info.sampling_seed
            has_min_p = info.need_min_p_sampling
            truncates = has_min_p or info.need_top_k_sampling or info.need_top_p_sampling
        if greedy:
            return None
        settings = info.temperatures, info.top_ks, info.top_ps, info.min_ps
        return cls(*settings, seeds, positions, truncates, has_min_p)

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """A token [B * W] for each row of `logits` [B * W, V], which stay as they are."""
        if self.seeds is None:
            return sample(logits, self.temperatures, self.top_ks, self.top_ps, self.min_ps)
        return self._draw_seeded(logits, self.seeds)

    def _draw_seeded(self, logits: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
        """A seed fixes the token at each position, so only SGLang's own draw will do."""
        if self.positions is None:
            raise ValueError("seeded sampling needs the position of each node")
        width = len(logits) // len(seeds)
        settings = (
            setting.view(-1, 1).expand(-1, width).reshape(-1).contiguous()
            for setting in (self.temperatures, self.top_ks, self.top_ps, self.min_ps, seeds)
        )
        by_row = logits, *settings, self.positions.flatten()[: len(logits)]
        rows = max(1, SEEDED_LOGITS // logits.shape[1])
        slices = zip(*(tensor.split(rows) for tensor in by_row), strict=True)
        return torch.cat([self._draw_rows(*tensors) for tensors in slices]).long()

    def _draw_rows(
        self,
        logits: torch.Tensor,
        temperatures: torch.Tensor,
        top_ks: torch.Tensor,
        top_ps: torch.Tensor,
        min_ps: torch.Tensor,
        seeds: torch.Tensor,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        from sglang.srt.layers import sampler

        probs = (logits / temperatures[:, None]).softmax(dim=-1)
        if not self.truncates:
            return sampler.sampling_from_probs_torch(probs, seeds, positions)
        return sampler.top_k_top_p_min_p_sampling_from_probs_torch(
            probs, top_ks, top_ps, min_ps, self.has_min_p, seeds, positions
        )
