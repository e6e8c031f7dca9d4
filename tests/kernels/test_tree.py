import itertools
import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernels.gpu_check.agreement import assert_same
from kernels.top_k import top_log_probs
from kernels.tree import build_tree_reference
from tests.support.tree_step import common

build = common("ddtree_utils").build_ddtree_tree_from_topk

GOLDEN = json.loads(Path(__file__).with_name("golden-trees.json").read_text())["cases"]


def paths(token_ids, parents):
    """The tokens from the root to each filled node under it."""
    found = {0: ()}
    for node, parent in enumerate(parents):
        if parent >= 0:
            found[node] = (*found[parent], token_ids[node])
    return list(found.values())[1:]


def paths_of(tree, request=0):
    return paths(tree.token_ids[request].tolist(), tree.parents[request].tolist())


def golden_case(case):
    marks = [pytest.mark.slow] if case["budget"] > 16 else []
    return pytest.param(case, marks=marks, id=f"budget-{case['budget']}")


@pytest.mark.parametrize("case", [golden_case(case) for case in GOLDEN])
def test_tree_equals_that_of_the_papers_implementation(case):
    inputs = torch.tensor([case["top_log_probs"]]), torch.tensor([case["top_token_ids"]])
    expected = sorted(paths(case["token_ids"], case["parents"]))
    assert sorted(paths_of(build(*inputs, case["budget"]))) == expected
    assert sorted(paths_of(build_tree_reference(*inputs, case["budget"]))) == expected


@st.composite
def draft_logits(draw):
    shape = 3, draw(st.integers(1, 3)), draw(st.integers(1, 4))
    awkward = st.sampled_from([0.0, -0.0, 1.0, -math.inf, math.nan])
    count = math.prod(shape)
    values = st.lists(awkward | st.floats(-8, 8, width=32), min_size=count, max_size=count)
    return torch.tensor(draw(values)).view(shape)


@pytest.mark.slow
@settings(max_examples=40)
@given(draft_logits(), st.integers(1, 12))
def test_tree_holds_the_likeliest_of_all_prefixes(logits, budget):
    batch, depth, vocab = logits.shape
    candidates = [x.view(batch, depth, -1) for x in top_log_probs(logits.flatten(0, 1), budget)]
    tree = build(*candidates, budget)
    assert_same(vars(tree), vars(build_tree_reference(*candidates, budget)))

    log_probs = logits.double().masked_fill(logits.isnan(), -math.inf).log_softmax(2).tolist()
    for request, table in enumerate(log_probs):
        scores = {
            prefix: sum(table[place][token] for place, token in enumerate(prefix))
            for length in range(1, depth + 1)
            for prefix in itertools.product(range(vocab), repeat=length)
        }
        best = sorted((x for x in scores.values() if math.isfinite(x)), reverse=True)[:budget]
        placed = paths_of(tree, request)
        assert len(set(placed)) == len(placed)
        assert [scores[path] for path in placed] == pytest.approx(best, abs=1e-4)
        assert tree.depths[request, 1 : len(placed) + 1].tolist() == [len(x) for x in placed]


def test_one_candidate_a_position_gives_the_chain_and_leaves_the_rest_unfilled():
    tokens = torch.tensor([[[5], [6], [7]]], dtype=torch.int32)
    tree = build(torch.full((1, 3, 1), -1.0), tokens, 5, root_tokens=torch.tensor([9]))
    assert tree.token_ids.tolist() == [[9, 5, 6, 7, 0, 0]]
    assert tree.parents.tolist() == [[-1, 0, 1, 2, -1, -1]]
    assert tree.depths.tolist() == [[0, 1, 2, 3, 0, 0]]


@pytest.mark.parametrize("impossible", [-math.inf, math.nan])
def test_impossible_candidates_are_never_placed(impossible):
    log_probs = torch.tensor([[[-1.0, impossible], [impossible] * 2], [[impossible] * 2] * 2])
    tree = build(log_probs, torch.arange(8).view(2, 2, 2), 3)
    assert tree.parents.tolist() == [[-1, 0, -1, -1], [-1] * 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_candidates_may_be_strided_and_of_any_float_type(dtype):
    log_probs = torch.tensor([[[-0.5, -0.25], [-1.0, -4.0]]], dtype=dtype).transpose(1, 2)
    tree = build(log_probs, torch.tensor([[[1, 3], [2, 4]]]).transpose(1, 2), 4)
    assert paths_of(tree) == [(1,), (1, 3), (2,), (2, 3)]


def test_cpu_tensors_give_a_tree_without_the_interpreter_too(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr("kernels.tree.build_tree_kernel", None)
    assert paths_of(build(torch.zeros(1, 1, 2), torch.tensor([[[4, 5]]]), 2)) == [(4,), (5,)]


def test_an_empty_batch_gives_no_trees():
    assert build(torch.empty(0, 3, 2), torch.empty(0, 3, 2).long(), 4).parents.shape == (0, 5)


@pytest.mark.parametrize(
    ("shape", "id_shape", "budget", "message"),
    [
        ((1, 2, 2), (1, 2, 2), 0, "from 1 to 1024"),
        ((1, 2, 2), (1, 2, 2), 1025, "from 1 to 1024"),
        ((2, 2), (2, 2), 4, r"\[batch, depth, k\]"),
        ((1, 2, 2), (1, 2, 3), 4, r"\[batch, depth, k\]"),
        ((1, 0, 2), (1, 0, 2), 4, "positive"),
        ((1, 512, 1), (1, 512, 1), 4, "at most 511"),
    ],
)
def test_bad_input_is_refused_by_name(shape, id_shape, budget, message):
    with pytest.raises(ValueError, match=message):
        build(torch.zeros(shape), torch.zeros(id_shape, dtype=torch.int64), budget)
