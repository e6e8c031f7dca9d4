"""Offsets past 2**31, reached with 32-bit inputs. Sparse files stand in for the memory."""

import pytest
import torch

from kernels.gpu_check.agreement import assert_same
from kernels.gpu_check.inputs import Inputs
from kernels.layout import layout_reference, write_layout
from kernels.move_kv import KVMover
from kernels.penalties import penalize, penalize_reference
from kernels.sample import sample
from kernels.top_k import top_log_probs

STRIDE = 2**30 + 1


@pytest.fixture
def memory(tmp_path):
    def mapped(dtype):
        path, size = tmp_path / "memory", 4 * STRIDE + 64
        with path.open("wb") as file:
            file.truncate(size * dtype.itemsize)
        tensor = torch.from_file(str(path), shared=True, size=size, dtype=dtype)
        path.unlink()
        return tensor

    return mapped


def test_the_mask_of_a_late_request_lands_in_its_place(memory):
    mask, trees = memory(torch.uint8), Inputs("cpu").tree(2, 1, 2)
    write_layout(trees, torch.tensor([STRIDE, 0], dtype=torch.int32), mask=mask, prefix="skip")
    expected = layout_reference(trees, torch.tensor([0, 0])).mask[9:]
    assert_same(mask[3 * (STRIDE + 3) :][:9].bool(), expected)


def test_kv_moves_between_distant_slots(memory):
    cache = memory(torch.uint8).as_strided((4, 3), (STRIDE, 1))
    cache[3] = 7
    KVMover([cache]).move(torch.tensor([[0, 2]]), torch.tensor([0, 2, 3], dtype=torch.int32))
    assert cache[:, 0].tolist() == [0, 0, 7, 7]


def test_distant_rows_of_logits_are_read_and_written(memory):
    inputs = Inputs("cpu")
    near = inputs.logits(4, 33)
    far = memory(torch.float32).as_strided((4, 33), (STRIDE, 1)).copy_(near)
    assert_same(top_log_probs(far, 3), top_log_probs(near, 3))
    one = torch.ones(1)
    assert_same(sample(far, one, one.int(), one, one), near.argmax(1))

    trees, tables = inputs.tree(1, 2, 3), inputs.penalties(1, 33)
    penalize(far, trees, tables)
    penalize_reference(near, trees, tables)
    torch.testing.assert_close(far, near)
