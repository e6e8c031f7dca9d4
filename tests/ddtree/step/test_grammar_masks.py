"""A grammar's masks over a tree, against replaying each node's path from the root."""

import random

import pytest
import torch

from tests.support.tree_step import common

constraints, grammar = common("constraints"), common("grammar")
VOCAB, END = 70, 31  # 31 is a word's sign bit.


class SumGrammar:
    """Forbids a third of the tokens, chosen by the sum of those so far. END ends it."""

    def __init__(self, tokens=()):
        self.tokens = list(tokens)

    def allowed(self):
        return {token for token in range(VOCAB) if (token + sum(self.tokens)) % 3}

    def accept_token(self, token):
        assert token in self.allowed() and not self.is_terminated()
        self.tokens.append(token)

    def rollback(self, count):
        del self.tokens[-count:]

    def is_terminated(self):
        return END in self.tokens

    def fill_vocab_mask(self, masks, row):
        masks[row] = packed(self.allowed())


def packed(tokens):
    words = [sum(1 << token % 32 for token in tokens if token // 32 == word) for word in range(3)]
    return torch.tensor(words).int()


@pytest.mark.parametrize(("seed", "width"), [(0, 1), (1, 9), (2, 65), (3, 65), (4, 1025)])
def test_each_node_gets_the_mask_after_its_own_path(seed, width):
    rng = random.Random(seed)
    # The widest is a root with 1024 children, which a walk that recurses by sibling cannot take.
    parents = [-1, *(rng.randrange(node) * (width < 1025) for node in range(1, width))]
    tokens = [rng.choice([END, 200, *range(0, VOCAB, 5)]) for _ in parents]
    masks, state = torch.full((width, 3), -1, dtype=torch.int32), SumGrammar([1])

    constraints.fill_tree_masks(state, parents, tokens, masks)

    assert state.tokens == [1]
    after = {0: state}
    for node, (parent, token) in enumerate(zip(parents, tokens, strict=True)):
        if parent in after and token in after[parent].allowed() - {END}:
            after[node] = SumGrammar([*after[parent].tokens, token])
        wanted = packed(after[node].allowed()).tolist() if node in after else [-1] * 3
        assert masks[node].tolist() == wanted


@pytest.mark.parametrize("first_token", [0, 24, 64, 96])
def test_a_shard_of_the_drafters_logits_loses_only_forbidden_tokens(first_token):
    allowed, logits = {3, END, 32, 69}, torch.zeros(1, 40)
    grammar.demote_forbidden(logits, packed(allowed)[None], first_token)
    kept = {first_token + column for column in (logits[0] == 0).nonzero()[:, 0].tolist()}
    # Past the mask lies only the shard's padding, which the top-k leaves out.
    assert kept == {t for t in range(first_token, first_token + 40) if t in allowed or t >= 96}
