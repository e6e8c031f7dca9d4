"""A second DFlash worker of another shape stops its hooks. Real releases test those that fit."""

import pytest

from patches.ddtree.codemods import state_budget_v2, worker_v2
from patchkit.codemods import sample_tree
from patchkit.errors import DoesNotFit


def test_a_worker_that_drafts_in_another_way_does_not_fit():
    worker = """
        class DFlashWorkerV2:
            def forward_batch_generation(self, batch):
                drafted = self.draft(batch)
        """
    with pytest.raises(DoesNotFit, match="inference_mode"):
        worker_v2.apply(sample_tree(worker))


def test_a_pool_that_is_sized_in_another_way_does_not_fit():
    budget = {"srt/kv_cache.py": "def profile():\n    rest = self.size_states(rest)\n"}
    with pytest.raises(DoesNotFit, match="handle_max_mamba_cache"):
        state_budget_v2.apply(sample_tree(budget))
