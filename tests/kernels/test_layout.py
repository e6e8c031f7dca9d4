import pytest
import torch

from kernels.gpu_check.agreement import assert_same
from kernels.gpu_check.inputs import Inputs
from kernels.layout import MaskBuffer, layout_reference, write_layout
from kernels.tree import Tree

# The root has children 1 and 2, node 3 hangs under 2, and slot 4 is unfilled.
TREE = Tree(
    token_ids=torch.tensor([[9, 5, 6, 7, 0]]),
    parents=torch.tensor([[-1, 0, 0, 2, -1]]),
    depths=torch.tensor([[0, 1, 1, 2, 0]]),
    max_depth=2,
)


def drawn(prefix_len, columns, **options):
    mask = torch.full((5, columns), 7, dtype=torch.uint8)
    write_layout(TREE, torch.tensor([prefix_len], dtype=torch.int32), mask=mask, **options)
    return ["".join(map(str, row)) for row in mask.tolist()]


def test_a_node_sees_the_prefix_its_ancestors_and_itself():
    assert drawn(2, 7) == ["1110000", "1111000", "1110100", "1110110", "1100001"]


def test_a_window_counts_depth_and_not_node_index():
    assert drawn(2, 7, window=1) == ["0110000", "0011000", "0010100", "0000110", "0100001"]


def test_prefix_columns_can_be_skipped_or_left_out():
    assert drawn(2, 7, prefix="skip") == ["7710000", "7711000", "7710100", "7710110", "7700001"]
    assert drawn(2, 5, prefix="none") == ["10000", "11000", "10100", "10110", "00001"]


def test_positions_and_links_follow_the_tree_and_padding_is_a_chain():
    positions, child, sibling = (torch.full((11,), 99, dtype=torch.int32) for _ in range(3))
    write_layout(
        TREE, torch.tensor([10, 1]), positions=positions, next_token=child, next_sibling=sibling
    )
    assert positions.tolist() == [10, 11, 11, 12, 10, 1, 2, 3, 4, 5, 99]
    assert child.tolist() == [1, -1, 3, -1, -1, 1, 2, 3, 4, -1, 99]
    assert sibling.tolist() == [-1, 2, -1, -1, -1, -1, -1, -1, -1, -1, 99]


def test_a_mask_buffer_never_writes_the_prefix():
    buffer = MaskBuffer(torch.empty((5, 105), dtype=torch.uint8))
    buffer.tensor[:, :100] = 7
    for _ in range(2):
        buffer.write(TREE, torch.tensor([100]))
    assert (buffer.tensor[:, :100] == 7).all()
    assert buffer.tensor[3, 100:].tolist() == [1, 0, 1, 1, 0]


def test_nothing_is_written_past_the_end_of_a_short_mask():
    memory = torch.full((200,), 7, dtype=torch.uint8)
    write_layout(TREE, torch.tensor([20]), mask=memory[:30])
    assert memory[:30].max() == 1
    assert (memory[30:] == 7).all()


@pytest.mark.slow
def test_offsets_add_up_over_more_requests_than_one_load_holds():
    inputs = Inputs("cpu")
    trees, prefix_lens = inputs.tree(131, 1, 1), inputs.integers(9, 131)
    expected = layout_reference(trees, prefix_lens).mask
    mask = torch.zeros_like(expected)
    write_layout(trees, prefix_lens, mask=mask)
    assert_same(mask, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": torch.empty(4)}, "positions must be contiguous and hold at least 5"),
        ({"positions": torch.empty(10)[::2]}, "positions must be contiguous"),
        ({"mask": torch.empty(99)}, "bool or uint8"),
        ({"next_token": torch.empty(5)}, "both or neither"),
        ({"prefix": "all"}, "prefix must be one of"),
    ],
)
def test_unusable_buffers_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        write_layout(TREE, torch.tensor([1]), **options)
