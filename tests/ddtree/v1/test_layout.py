"""What a backend is handed: the mask's buffer, and a window that counts depth."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.tree_step import common

layout, utils = common("layout"), common("ddtree_utils")
WIDTH = 4


def forked(batch=1):
    """Nodes 1 and 2 are the root's children, and node 3 is the child of 1."""
    log_probs = torch.tensor([[0.5, 0.4], [0.6, 0.1]]).log().expand(batch, 2, 2).contiguous()
    tree = utils.build_ddtree_tree_from_topk(log_probs, torch.ones(batch, 2, 2).long(), WIDTH - 1)
    assert tree.parents[0].tolist() == [-1, 0, 0, 1]
    return tree


def triton_backend(**fields):
    def attend(*args, **options):
        return args, options

    return SimpleNamespace(extend_attention_fwd=attend, max_context_len=9, device="cpu", **fields)


def write(backend, prefixes):
    writer = layout.TreeLayout(backend, WIDTH, 3, "cpu")
    return writer.write(forked(len(prefixes)), torch.tensor(prefixes), sum(prefixes))


def test_the_mask_goes_straight_into_the_buffer_that_tritons_graphs_read():
    captured = torch.zeros(40, dtype=torch.uint8)
    hybrid = SimpleNamespace(
        full_attn_backend=triton_backend(cuda_graph_custom_mask=captured),
        linear_attn_backend=SimpleNamespace(),
    )
    assert write(hybrid, [1]).mask is captured
    assert captured[15:20].tolist() == [1, 1, 1, 0, 1]


def test_flashinfers_packed_buffer_of_the_same_name_is_left_alone():
    packed = torch.zeros(40, dtype=torch.uint8)
    written = write(SimpleNamespace(max_context_len=9, cuda_graph_custom_mask=packed), [1])
    assert written.mask.dtype == torch.bool
    assert not packed.any()


def test_a_mask_too_long_for_the_captured_buffer_is_whole():
    backend = triton_backend(cuda_graph_custom_mask=torch.zeros(20, dtype=torch.uint8))
    assert write(backend, [5]).mask[27:36].tolist() == [1, 1, 1, 1, 1, 1, 1, 0, 1]


def window_call(backend, window):
    return backend.extend_attention_fwd(*range(16), sliding_window_size=window)


def test_a_window_layer_sees_keys_by_depth_not_by_node_index():
    backend = triton_backend(sliding_window_size=2)
    write(backend, [50, 1])
    args, options = window_call(backend, 2)
    mask, offsets = args[9], args[11]
    assert mask[:24].view(WIDTH, 6).int().tolist() == [
        [1, 1, 1, 0, 0, 0],
        [0, 1, 1, 1, 0, 0],
        [0, 1, 1, 0, 1, 0],
        [0, 0, 1, 1, 0, 1],
    ]
    assert offsets.tolist() == [0, 24, 44, 44]
    assert options["sliding_window_size"] == -1
    assert not options["skip_prefix_custom_mask"]


def test_a_full_layer_keeps_the_backends_own_mask():
    backend = triton_backend(sliding_window_size=2)
    write(backend, [5])
    assert window_call(backend, -1) == (tuple(range(16)), {"sliding_window_size": -1})


def test_a_second_window_size_is_refused():
    backend = triton_backend(sliding_window_size=2)
    write(backend, [5])
    with pytest.raises(RuntimeError, match="one sliding window size"):
        window_call(backend, 3)
