"""What a verify step keeps for each node, in place of its recurrent state."""

from typing import NamedTuple

import torch


class Factors(NamedTuple):
    """A node's state is its parent's times exp(log_decay), plus update times key transposed.

    Row b * W + n belongs to node n of request b, so trees of every width share the buffers.
    """

    inputs: torch.Tensor  # [layers, rows, C] before the convolution
    keys: torch.Tensor  # [layers, rows, H, K] float32, normalized
    updates: torch.Tensor  # [layers, rows, HV, DV] float32
    log_decays: torch.Tensor  # [layers, rows, HV] float32

    @classmethod
    def allocate(
        cls, conv_states: torch.Tensor, states: torch.Tensor, rows: int
    ) -> "Factors":
        """For `conv_states` [layers, slots, C, T - 1] and `states` [layers, slots, HV, DV, K]."""
        layers, _, heads, value_size, key_size = states.shape
        channels = conv_states.shape[2]
        key_heads = (channels - heads * value_size) // (2 * key_size)
        return cls(
            conv_states.new_zeros((layers, rows, channels)),
            states.new_zeros((layers, rows, key_heads, key_size), dtype=torch.float32),
            states.new_zeros((layers, rows, heads, value_size), dtype=torch.float32),
            states.new_zeros((layers, rows, heads), dtype=torch.float32),
        )

    def of_layer(self, index: int) -> "Factors":
        """One layer's buffers, without the first dimension."""
        return Factors(*(buffer[index] for buffer in self))

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self)
