from types import SimpleNamespace

import pytest
import torch

from kernels.gpu_check.agreement import assert_same, assert_same_tree
from kernels.gpu_check.inputs import Inputs
from kernels.top_k import top_log_probs_reference
from kernels.tree import build_tree_reference
from tests.support.tree_step import common

step = common("step")

INPUTS = Inputs("cpu")
HIDDEN, WEIGHT = INPUTS.logits(2, 3, 8) / 9, INPUTS.logits(13, 8)
ROOTS = torch.tensor([4, 2])


def head(start=0, count=13, padded=16):
    """A shard whose padding would win if it were counted."""
    padding = 50 * HIDDEN[0, :1].expand(padded - count, -1)
    shard = SimpleNamespace(
        org_vocab_start_index=start, num_org_elements=count, num_org_elements_padded=padded
    )
    weight = torch.cat([WEIGHT[start : start + count], padding])
    return SimpleNamespace(weight=weight, shard_indices=shard)


def expected_tree(budget, k):
    candidates = top_log_probs_reference((HIDDEN @ WEIGHT.T).flatten(0, 1), k)
    return build_tree_reference(*(x.view(2, 3, -1) for x in candidates), budget, ROOTS)


class Ranks:
    """Runs two ranks in turn, twice: the second round hears what the first one sent."""

    world_size = 2

    def run(self, work):
        self.sent = [[], []]
        for _ in range(2):
            results = []
            for self.rank in (0, 1):
                self.call = -1
                results.append(work(self.rank))
        return results

    def _exchange(self, tensor):
        self.call += 1
        self.sent[self.rank].append(tensor.clone())
        return [sent[self.call] if sent else tensor for sent in self.sent]

    def all_gather(self, tensor, dim):
        return torch.cat(self._exchange(tensor), dim)

    def broadcast(self, tensor, src):
        tensor.copy_(self._exchange(tensor)[src])


@pytest.mark.parametrize(("budget", "cap"), [(9, None), (9, 2), (3, 1)])
def test_the_tree_comes_from_the_real_vocabulary_within_the_cap(budget, cap):
    tree = step.draft_tree(HIDDEN, head(), ROOTS, budget, cap)
    assert_same_tree(tree, expected_tree(budget, cap or budget))


def test_a_quantized_head_makes_its_own_logits():
    quantized, dense = head(), head().weight
    quantized.weight = dense.to(torch.int8)
    quantized.quant_method = SimpleNamespace(apply=lambda _head, hidden, _bias: hidden @ dense.T)
    assert_same_tree(step.draft_tree(HIDDEN, quantized, ROOTS, 4), expected_tree(4, 4))


def test_every_rank_builds_the_tree_of_the_whole_vocabulary():
    shards, ranks = [head(0, 8, 8), head(8, 5, 8)], Ranks()
    for tree in ranks.run(
        lambda rank: step.draft_tree(HIDDEN, shards[rank], ROOTS, 9, None, ranks)
    ):
        assert_same_tree(tree, expected_tree(9, 9))


def test_a_head_that_every_rank_holds_whole_is_not_gathered():
    """Gemma 4's is a plain embedding. Gathered, each token would be drafted twice."""
    whole, ranks = torch.nn.Embedding.from_pretrained(WEIGHT), Ranks()
    for tree in ranks.run(lambda _rank: step.draft_tree(HIDDEN, whole, ROOTS, 9, None, ranks)):
        assert_same_tree(tree, expected_tree(9, 9))


def test_ranks_whose_generators_differ_accept_the_same_path():
    tree, ranks, one = expected_tree(4, 4), Ranks(), torch.ones(2)
    sampling = common("sampling").Sampling(one, torch.tensor([99, 99]), one, one * 0)

    def accept(rank, group=ranks):
        torch.manual_seed(rank)
        return step.accept_tree(tree, torch.zeros(10, 13), sampling, tp_group=group)

    assert not torch.equal(accept(0, None).tokens, accept(1, None).tokens)
    assert_same(*ranks.run(accept))
