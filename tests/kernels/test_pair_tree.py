import itertools
import math

import pytest
import torch

from kernels.gpu_check.agreement import assert_same_tree
from kernels.pair_tree import build_pair_tree, build_pair_tree_reference

pytestmark = pytest.mark.slow


def lattice(batch, depth, k, seed=0):
    generator = torch.Generator().manual_seed(seed)
    scores = 2 * torch.randn(batch, depth, k, k, generator=generator)
    ids = torch.rand(batch, depth, 3 * k, generator=generator).argsort(2)[:, :, :k]
    log_mass = -torch.rand(batch, depth, generator=generator)
    return scores, ids, torch.arange(batch) + 1000, log_mass


def prefixes_of(tree, request):
    paths = [()]
    nodes = zip(tree.parents[request].tolist(), tree.token_ids[request].tolist(), strict=True)
    for parent, token in nodes:
        if parent >= 0:
            paths.append((*paths[parent], token))
    return paths[1:]


def every_prefix_best_first(scores, ids, log_mass):
    log_probs = scores.double().nan_to_num(nan=-math.inf, neginf=-math.inf).log_softmax(2)
    log_probs = (log_probs + log_mass[:, None, None]).tolist()
    depth, k = ids.shape
    found = {}
    for length in range(1, depth + 1):
        for path in itertools.product(range(k), repeat=length):
            score = sum(log_probs[d][(0, *path)[d]][c] for d, c in enumerate(path))
            if score > -math.inf:
                found[tuple(ids[range(length), path].tolist())] = score
    return sorted(found, key=found.get, reverse=True)


@pytest.mark.parametrize(("depth", "k", "budget"), [(1, 1, 1), (4, 3, 7), (3, 5, 33), (2, 2, 9)])
@pytest.mark.parametrize("hole", [None, -math.inf, math.nan])
def test_the_tree_holds_the_likeliest_prefixes(depth, k, budget, hole):
    scores, ids, roots, log_mass = lattice(20, depth, k)
    if hole is not None:
        scores[scores < -1] = hole
    tree = build_pair_tree(scores, ids, budget, roots, log_mass)
    assert_same_tree(tree, build_pair_tree_reference(scores, ids, budget, roots, log_mass))
    for request in range(20):
        expected = every_prefix_best_first(scores[request], ids[request], log_mass[request])
        assert prefixes_of(tree, request) == expected[:budget]


def test_a_real_drafters_shape_matches_the_reference(tiles):
    scores, ids, roots, _ = lattice(2, 15, 16)
    arguments = (3 * scores).bfloat16().float(), ids.int(), 31, roots.repeat_interleave(2)[::2]
    assert_same_tree(build_pair_tree(*arguments), build_pair_tree_reference(*arguments))


def test_ties_go_to_the_earlier_parent_and_candidate():
    ids = torch.tensor([[[5, 4], [7, 6]]])
    tree = build_pair_tree(torch.zeros(1, 2, 2, 2), ids, 5, torch.tensor([9]))
    assert prefixes_of(tree, 0) == [(5,), (4,), (5, 7), (5, 6), (4, 7)]


def test_the_deepest_and_widest_lattice_fits_the_tags():
    scores = torch.full((1, 63, 128, 128), -50.0)
    scores[..., 127] = 0
    ids = torch.arange(128).expand(1, 63, 128)
    tree = build_pair_tree(scores, ids, 64, torch.tensor([0]))
    assert prefixes_of(tree, 0) == [(127,) * n for n in range(1, 64)] + [(0,)]


@pytest.mark.parametrize(
    ("shape", "budget", "message"),
    [
        ((1, 64, 2), 4, "1 to 63 positions"),
        ((1, 2, 129), 4, "128 candidates"),
        ((1, 2, 2), 0, "budget"),
    ],
)
def test_sizes_past_the_limits_are_refused(shape, budget, message):
    scores, ids, roots, _ = lattice(*shape)
    with pytest.raises(ValueError, match=message):
        build_pair_tree(scores, ids, budget, roots)
