"""What a backend is handed: a window that counts depth."""

from types import SimpleNamespace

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


def write(prefixes, window):
    mask = common("kernels.layout").MaskBuffer(torch.empty(999, dtype=torch.bool))
    writer = layout.TreeLayout(SimpleNamespace(mask=mask))
    writer.window = window
    return writer.write(forked(len(prefixes)), torch.tensor(prefixes))


def test_a_window_layer_sees_keys_by_depth_not_by_node_index():
    window = DepthWindow(2, WIDTH, 3, "cpu")
    write([50, 1], window=window)
    mask, offsets = window.buffers()
    assert mask[:24].view(WIDTH, 6).int().tolist() == [
        [1, 1, 1, 0, 0, 0],
        [0, 1, 1, 1, 0, 0],
        [0, 1, 1, 0, 1, 0],
        [0, 0, 1, 1, 0, 1],
    ]
    assert offsets.tolist() == [0, 24, 44, 44]
