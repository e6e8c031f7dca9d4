"""What one DDTree step hands from the drafter to the target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from sglang.srt.speculative import spec_utils
from sglang.srt.speculative.dflash_info import DFlashVerifyInput


@dataclass
class DDTreeDraftInput:
    """The drafted trees of a batch, each tensor [batch, width]. Node 0 is the root."""

    token_ids: torch.Tensor
    parents: torch.Tensor
    depths: torch.Tensor
    positions: torch.Tensor


@dataclass
class DDTreeVerifyInput(DFlashVerifyInput):
    """DFlash's verify input, with one row for each node of each request's tree."""

    parents: torch.Tensor | None = None
    depths: torch.Tensor | None = None
    # Each node's first child and next sibling, under the names that hybrid backends read.
    retrieve_next_token: torch.Tensor | None = None
    retrieve_next_sibling: torch.Tensor | None = None
    # [batch, width]: where the target writes each node's KV.
    cache_slots: torch.Tensor | None = None
    # A masked verify step is planned from the prefix lengths, and DFlash adds a block to them.
    host_prefix_lens: torch.Tensor | None = None

    @classmethod
    def of(cls, draft: DDTreeDraftInput, **fields: Any) -> DDTreeVerifyInput:
        return cls(
            draft_token=draft.token_ids.view(-1),
            positions=draft.positions.view(-1),
            draft_token_num=draft.token_ids.shape[1],
            parents=draft.parents,
            depths=draft.depths,
            **fields,
        )

    def widen_plan(self, chain: DFlashVerifyInput) -> None:
        """Plan the tree's KV reads and writes, in releases where `chain` plans the block's."""
        assert self.cache_slots is not None
        for name in ("kv_loc_plan", "iteration_ids"):
            if (plan := getattr(chain, name, None)) is not None:
                wider = plan._source.plan(
                    req_pool_indices=plan.req_pool_indices,
                    seq_lens=plan.seq_lens,
                    seq_lens_cpu=plan.seq_lens_cpu,
                    write_virtual=self.cache_slots.view(-1),
                    read_extent=self.draft_token_num,
                )
                setattr(self, name, wider)
                if self.custom_mask is not None:
                    self.host_prefix_lens = plan.seq_lens_cpu

    def as_verify_step(self, step: Any) -> Any:
        """`step` of SGLang's sampling pipeline, with this tree's rows in place of the block's."""
        if self.custom_mask is None:
            rows = step.rows.block(self.draft_token.view(-1, self.draft_token_num))
        else:
            rows = step.rows.tree(self, full_mask=True)
        return msgspec.structs.replace(step, rows=rows)

    def prepare_for_verify(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Widen the batch's KV window from the drafter's block to the tree."""
        assert self.cache_slots is not None
        batch.out_cache_loc = self.cache_slots.view(-1)
        if self.host_prefix_lens is not None:
            batch.seq_lens_cpu = self.host_prefix_lens
        if not _DFLASH_TRACKS_STATE:
            spec_utils.prepare_mamba_track_for_verify(batch)
        return super().prepare_for_verify(batch, *args, **kwargs)


# Early releases leave the radix cache's checkpoint slots as the last prefill set them.
_DFLASH_TRACKS_STATE = (
    "prepare_mamba_track_for_verify" in DFlashVerifyInput.prepare_for_verify.__code__.co_names
)
