"""The tests' stand-ins for a card refuse what CUDA refuses, and nothing else."""

import pytest
import torch

from tests.support.graphs import StandInGraph, capture
from tests.support.two_memories import CARD, TwoMemories


def refuse(problem):
    raise RuntimeError(problem)


@pytest.fixture
def names():
    with TwoMemories(refuse):
        yield {"torch": torch, "card": torch.arange(4, device=CARD), "host": torch.arange(4)}


@pytest.mark.parametrize(
    "code",
    [
        "card + host",
        "(card * 2)[:2] + card.cpu()[:2]",
        "torch.cat([host, torch.zeros_like(card)])",
        "host[card]",
        "card[card] = host",
        "card.numpy()",
    ],
)
def test_the_two_do_not_mix(names, code):
    with pytest.raises(RuntimeError, match="card"):
        exec(code, names)


@pytest.mark.parametrize(
    "code",
    [
        "card.tolist()",
        "card[0].item()",
        "card.cpu()",
        "card + host.to(card.device)",
        "card + torch.tensor([1], device=card.device)",
        "card.copy_(host)",
        "card[:] = host",
        "card[host]",
        "card[card > 1]",
        "card.unique()",
        "card.repeat_interleave(card)",
    ],
)
def test_a_copy_or_a_wait_is_refused_only_while_a_graph_is_captured(names, code):
    exec(code, names)
    with pytest.raises(RuntimeError, match="while a graph is captured"), capture(StandInGraph()):
        exec(code, names)


def test_a_graph_replays_the_cards_work_and_not_the_hosts(names):
    card, host = names["card"], names["host"]
    with capture(graph := StandInGraph()):
        host += 1
        scaled = card * host[1].item() + card.repeat_interleave(card, output_size=6)[:4]
    card.copy_(torch.tensor([3, 2, 1, 0]))
    graph.replay()
    assert (host.tolist(), scaled.tolist()) == ([1, 2, 3, 4], [9, 7, 5, 2])
