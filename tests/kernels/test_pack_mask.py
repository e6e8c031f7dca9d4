import numpy as np
import pytest
import torch

from kernels.pack_mask import pack_mask


def packed_by_kernel(mask, keys, width, room):
    key_starts = torch.tensor([0, *keys]).cumsum(0).int()
    packed = torch.full((room + 4,), 85, dtype=torch.uint8)
    byte_starts = torch.full_like(key_starts, -1)
    pack_mask(mask, key_starts, width, packed[:room], byte_starts)
    assert packed[room:].tolist() == [85] * 4
    return packed[:room].tolist(), byte_starts.tolist()


def test_each_request_starts_on_a_byte_with_its_lowest_bit(tiles):
    mask = torch.tensor([1, 1, 0, 1, 0, 1, *[0] * 8, 1, 1]).bool()
    assert packed_by_kernel(mask, [3, 5], 2, room=3) == ([0b101011, 0, 0b11], [0, 1, 3])


def test_nothing_is_read_or_written_past_an_end(tiles):
    mask = torch.zeros(64, dtype=torch.bool)[:4]
    assert packed_by_kernel(mask, [8, 8], 2, room=3) == ([0b11110000, 255, 255], [0, 2, 4])


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[3] * 130, [45_000, 7]], ids=["many requests", "long prefix"])
def test_it_agrees_with_numpy_past_one_round_of_each_loop(keys):
    mask = torch.rand(sum(keys) * 3, generator=torch.Generator().manual_seed(0)) < 0.5
    blocks = mask.split([count * 3 for count in keys])
    parts = [np.packbits(block.numpy(), bitorder="little") for block in blocks]
    starts = np.cumsum([0, *map(len, parts)]).tolist()
    assert packed_by_kernel(mask, keys, 3, starts[-1]) == (np.concatenate(parts).tolist(), starts)
