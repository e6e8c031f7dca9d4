import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.tree_step import common

sampling = common("sampling")


@pytest.fixture
def drawn_sizes(monkeypatch):
    """Stands in for SGLang's sampler: a draw names the row's seed, position and best token."""
    sizes = []

    def draw(probs, *settings):
        sizes.append(probs.numel())
        seeds, positions = settings[-2:]
        return seeds + positions if probs.is_meta else seeds + positions + probs.argmax(1)

    sampler = SimpleNamespace(
        sampling_from_probs_torch=draw, top_k_top_p_min_p_sampling_from_probs_torch=draw
    )
    monkeypatch.setitem(sys.modules, "sglang.srt.layers", SimpleNamespace(sampler=sampler))
    return sizes


def seeded(seeds, positions, truncates=True):
    ones = torch.ones_like(seeds, dtype=torch.float32)
    return sampling.Sampling(ones[:, None], ones.int(), ones, ones, seeds, positions, truncates)


def test_a_full_batch_is_drawn_in_slices_of_bounded_size(drawn_sizes):
    with torch.device("meta"):
        logits = torch.empty(48 * 16, 248_320)
        picks = seeded(torch.arange(48), torch.arange(len(logits))).draw(logits)
    assert picks.shape == (len(logits),)
    assert sum(drawn_sizes) == logits.numel()
    assert max(drawn_sizes) <= 1 << 24


@pytest.mark.parametrize("truncates", [False, True])
def test_each_row_keeps_its_seed_and_position_across_slices(drawn_sizes, monkeypatch, truncates):
    monkeypatch.setattr(sampling, "SEEDED_LOGITS", 4 * 6)
    picks = seeded(torch.tensor([100, 200]), 10 * torch.arange(6), truncates).draw(torch.eye(6))
    assert picks.tolist() == [100, 111, 122, 233, 244, 255]
    assert drawn_sizes == [24, 12]


def test_only_seeded_requests_go_through_sglangs_sampler(drawn_sizes):
    settings = seeded(100 * torch.arange(1, 5), 10 * torch.arange(8))
    picks = dataclasses.replace(settings, seeded=[False, True, True, False]).draw(torch.eye(8))
    assert picks.tolist() == [0, 1, 222, 233, 344, 355, 6, 7]
    assert drawn_sizes == [4 * 8]
