"""The fields of a DFlash drafter's config that change a tree, and never a chain."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..fixes.drafter_config import number

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig


@dataclass(frozen=True)
class LogitScale:
    """What turns the LM head's output into the drafter's logits."""

    multiplier: float
    softcap: float  # 0 for none.

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self.softcap <= 0:
            return logits.float() * self.multiplier
        scaled = logits.float() * (self.multiplier / self.softcap)
        return scaled.tanh_().mul_(self.softcap)


def logit_scale(config: PretrainedConfig) -> LogitScale | None:
    """It keeps the tokens' order, so a chain ignores it. A tree's shape does not."""
    multiplier = number(config, "output_multiplier") or 1.0
    softcap = number(config, "final_logit_softcapping") or 0.0
    return LogitScale(multiplier, softcap) if multiplier != 1 or softcap > 0 else None
