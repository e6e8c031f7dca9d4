"""What a backend is handed: the mask's buffer, and a window that counts depth."""

import pytest
import torch

from tests.support.tree_step import common

layout, utils = common("layout"), common("ddtree_utils")
DepthWindow = common("window").DepthWindow
WIDTH = 4


def forked(batch=1):
    """Nodes 1 and 2 are the root's children, and node 3 is the child of 1."""
    log_probs = torch.tensor([[0.5, 0.4], [0.6, 0.1]]).log().expand(batch, 2, 2).contiguous()
    tree = utils.build_ddtree_tree_from_topk(log_probs, torch.ones(batch, 2, 2).long(), WIDTH - 1)
    assert tree.parents[0].tolist() == [-1, 0, 0, 1]
    return tree


def write(prefixes, graph_mask=None, window=None):
    writer = layout.TreeLayout(WIDTH, "cpu")
    writer.graph_mask, writer.window = lambda: graph_mask, window
    return writer.write(forked(len(prefixes)), torch.tensor(prefixes), sum(prefixes))


def test_the_mask_goes_straight_into_the_buffer_that_tritons_graphs_read():
    captured = torch.zeros(40, dtype=torch.uint8)
    written = write([1], captured)
    assert written.mask is captured and written.replayable
    assert captured[15:20].tolist() == [1, 1, 1, 0, 1]


def test_any_other_backend_gets_a_boolean_mask():
    written = write([1])
    assert written.mask.dtype == torch.bool and written.replayable


def test_a_mask_too_long_for_the_captured_buffer_is_whole_and_rules_out_a_replay():
    written = write([5], torch.zeros(20, dtype=torch.uint8))
    assert written.mask[27:36].tolist() == [1, 1, 1, 1, 1, 1, 1, 0, 1]
    assert not written.replayable


def test_a_window_layer_sees_keys_by_depth_not_by_node_index():
    window = DepthWindow(2, WIDTH, 3, "cpu")
    write([50, 1], window=window)
    mask, offsets = window.mask_for(2)
    assert mask[:24].view(WIDTH, 6).int().tolist() == [
        [1, 1, 1, 0, 0, 0],
        [0, 1, 1, 1, 0, 0],
        [0, 1, 1, 0, 1, 0],
        [0, 0, 1, 1, 0, 1],
    ]
    assert offsets.tolist() == [0, 24, 44, 44]


def test_a_second_window_size_is_refused():
    with pytest.raises(RuntimeError, match="one sliding window size"):
        DepthWindow(2, WIDTH, 3, "cpu").mask_for(3)
