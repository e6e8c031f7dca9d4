import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernels.gpu_check.inputs import Inputs
from kernels.top_k import top_log_probs, top_log_probs_reference


def assert_equals_reference(logits, k):
    assert_close(top_log_probs(logits, k), top_log_probs_reference(logits, k), rtol=0, atol=1e-4)


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([0.0, -0.0, 1.5, -3.0, -math.inf, math.nan]), min_size=1, max_size=70),
    st.integers(1, 9),
)
def test_ties_go_to_the_lower_token_and_nan_counts_as_impossible(values, k):
    assert_equals_reference(torch.tensor([values, values[::-1]]), k)


@pytest.mark.slow
@pytest.mark.parametrize(("vocab", "k"), [(49_152, 16), (151_936, 64), (248_320, 1024)])
def test_real_vocabularies_give_the_references_tokens(vocab, k):
    logits = Inputs("cpu").logits(2, vocab)
    logits[1, -k:] += 30  # All the best tokens in the last few groups.
    assert_equals_reference(logits.bfloat16(), k)


def test_a_slice_of_wider_logits_is_read_by_its_stride():
    assert_equals_reference(Inputs("cpu").logits(3, 50)[:, 4:37], 7)


def test_an_infinite_logit_takes_all_the_probability():
    log_probs, token_ids = top_log_probs(torch.tensor([[1.0, math.inf, 2.0]]), 2)
    assert token_ids.tolist() == [[1, 2]]
    assert log_probs.exp().tolist() == [[1.0, 0.0]]
