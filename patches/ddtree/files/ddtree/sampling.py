"""A batch's sampling settings, and the token that they sample at every node."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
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
    seeded: Sequence[bool] | None = None  # Which requests have a seed. By default, all.

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """A token for each row of `logits` [B * W, V], which is not changed."""
        if self.seeds is not None and (self.seeded is None or all(self.seeded)):
            return self._draw_seeded(logits, self.seeds, 0, len(self.seeds))
        picks = sample(logits, self.temperatures, self.top_ks, self.top_ps, self.min_ps)
        if self.seeds is not None and self.seeded is not None:
            # By slices of neighboring requests, so no index is copied to the device.
            start, by_request = 0, picks.view(len(self.seeds), -1)
            for seeded, neighbors in itertools.groupby(self.seeded):
                end = start + len(list(neighbors))
                if seeded:
                    drawn = self._draw_seeded(logits, self.seeds, start, end)
                    by_request[start:end] = drawn.view(end - start, -1)
                start = end
        return picks

    def _draw_seeded(
        self, logits: torch.Tensor, seeds: torch.Tensor, start: int, end: int
    ) -> torch.Tensor:
        """A seed fixes each position's token, so this must be SGLang's own draw.

        This draws for the requests from `start` to before `end`.
        """
        if self.positions is None:
            raise ValueError("seeded sampling needs the position of each node")
        width = len(logits) // len(seeds)
        settings = (
            setting.view(-1, 1)[start:end].expand(-1, width).reshape(-1).contiguous()
            for setting in (
                self.temperatures,
                self.top_ks,
                self.top_ps,
                self.min_ps,
                seeds,
            )
        )
        nodes = slice(start * width, end * width)
        by_row = logits[nodes], *settings, self.positions.flatten()[nodes]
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
