"""A batch's sampling settings, and the token that they sample at every node."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .kernels.sample import sample

# The most logits that one seeded draw takes. SGLang's sampler sorts them and copies
# them as float64. For all nodes of a full batch, a server has too little memory free.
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
    positions: torch.Tensor | None = None  # [B * W]: each node's position.
    truncates: bool = True  # Some request has a top-k, a top-p or a min-p.
    has_min_p: bool = False

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """A token for each row of `logits` [B * W, V], which is not changed."""
        if self.seeds is None:
            return sample(
                logits, self.temperatures, self.top_ks, self.top_ps, self.min_ps
            )
        return self._draw_seeded(logits, self.seeds)

    def _draw_seeded(self, logits: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
        """A seed fixes each position's token, so this must be SGLang's own draw."""
        if self.positions is None:
            raise ValueError("seeded sampling needs the position of each node")
        width = len(logits) // len(seeds)
        settings = (
            setting.view(-1, 1).expand(-1, width).reshape(-1).contiguous()
            for setting in (
                self.temperatures,
                self.top_ks,
                self.top_ps,
                self.min_ps,
                seeds,
            )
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
