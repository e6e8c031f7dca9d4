import pytest
import torch

from kernels.gpu_check.attention import Heads, TreeAttention
from kernels.gpu_check.inputs import Inputs

pytestmark = pytest.mark.slow


def case(lengths, budget, heads, **options):
    inputs = Inputs("cpu")
    return TreeAttention(inputs, inputs.tree(len(lengths), 5, budget), lengths, heads, **options)


@pytest.mark.parametrize(
    ("lengths", "budget", "heads"),
    [([0, 1], 1, Heads(1, 1, 16)), ([33, 7], 33, Heads(6, 2, 24)), ([5], 3, Heads(2, 2, 136))],
)
def test_nodes_attend_to_the_prefix_and_their_ancestors(lengths, budget, heads, tiles):
    case(lengths, budget, heads).check()


@pytest.mark.slow
def test_long_and_short_prefixes_are_split_each_by_its_own_length(tiles):
    case([1543, 5, 1024], 7, Heads(2, 1, 16), sinks=True).check()


def test_a_scaled_16_bit_cache_is_read_with_its_scales():
    attention = case([40], 7, Heads(2, 1, 16), dtype=torch.float16)
    attention.prefix = attention.prefix._replace(key_scale=0.5, value_scale=3.0)
    attention.check()


def test_the_check_fails_for_a_causal_mask():
    attention = case([3], 7, Heads(2, 1, 16))
    expected = attention.expected()
    attention.mask.copy_(torch.ones(8, 11).tril(3).flatten())
    assert (attention.attend() - expected).abs().max() > 0.1
