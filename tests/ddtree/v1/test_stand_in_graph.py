"""The stand-in graph goes wrong where a CUDA graph would."""

import pytest
import torch

from tests.support.graphs import StandInGraph, capture
from tests.support.tree_step import common


def captured(function):
    graph = StandInGraph()
    with capture(graph):
        return graph, function()


def test_a_replay_reads_what_was_written_in_place():
    values = torch.zeros(4)
    graph, total = captured(lambda: (values.view(2, 2).T + 1).sum(1).unsqueeze_(0))
    values.copy_(torch.arange(4))
    graph.replay()
    assert total.tolist() == [[4, 6]]


def test_a_replay_misses_a_replaced_tensor_and_a_changed_scalar():
    inputs = {"values": torch.ones(2), "scale": 2}
    graph, scaled = captured(lambda: inputs["values"] * inputs["scale"])
    inputs.update(values=torch.zeros(2), scale=5)
    graph.replay()
    assert scaled.tolist() == [2, 2]


def test_a_replay_launches_triton_kernels_on_the_captured_tensors():
    utils, layout = common("ddtree_utils"), common("kernels.layout")
    tree = utils.build_ddtree_tree_from_topk(torch.zeros(1, 2, 1), torch.ones(1, 2, 1).long(), 2)
    prefix, positions = torch.tensor([0]), torch.zeros(3).long()
    graph, _ = captured(lambda: layout.write_layout(tree, prefix, positions=positions))
    prefix.fill_(7)
    graph.replay()
    assert positions.tolist() == [7, 8, 9]


def test_reading_a_value_during_capture_is_an_error():
    with pytest.raises(RuntimeError, match="waits for the device"):
        captured(lambda: torch.ones(1).item())
