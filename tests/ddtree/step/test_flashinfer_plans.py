"""A replay's plan, with the device's tensors on `meta`, where reading a value is an error."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.tree_step import common

flashinfer = common("flashinfer")


def on_device(size, dtype=torch.int32):
    return torch.empty(size, dtype=dtype, device="meta")


def planner_of(width, host_plan=None):
    return flashinfer.ReplayPlanner(width, 1, host_plan)


def test_a_padded_batch_is_planned_from_host_lengths_alone(monkeypatch):
    planned, packed = {}, []
    monkeypatch.setattr(flashinfer, "pack_mask", lambda *args: packed.append(args))
    wrapper = SimpleNamespace(
        begin_forward=object(),
        is_cuda_graph_enabled=True,
        _custom_mask_buf=on_device(999, torch.uint8),
        _mask_indptr_buf=on_device(4),
    )
    planner = planner_of(10, lambda *_, **options: planned.update(options))
    planner.prefix_lens_cpu = torch.tensor([5, 30])
    mask = on_device(999, torch.bool)

    planner.captured = True
    planner.plan_for(wrapper)(on_device(4), on_device(4), custom_mask=mask)

    assert {name: torch.as_tensor(value).tolist() for name, value in planned.items()} == {
        "qo_indptr_host": [0, 10, 20, 30],
        "kv_indptr_host": [0, 15, 55, 66],
        "kv_lens_host": [15, 40, 11],
        "max_q_len": 10,
        "max_kv_len": 40,
    }
    assert [args[0] is mask for args in packed] == [True]


class Capturing:
    """A graph's wrapper whose plan takes its workspace as FlashInfer's `PrefillPlan` does."""

    is_cuda_graph_enabled, _int_workspace_buffer, planned = True, None, False

    def __init__(self, workspace, width):
        self._float_workspace_buffer, self.width = workspace, width

    def reset_workspace_buffer(self, floats, _integers):
        self._float_workspace_buffer = floats

    def begin_forward(self, qo_indptr, *args, custom_mask):
        batch, (heads, kv_heads, head_size) = len(qo_indptr) - 1, args[3:6]
        tile = 128 if head_size < 256 else 64
        tiles = -(-batch * self.width * (heads // kv_heads) // tile) + batch - 1
        needed = heads * tiles * tile * (head_size + 1) * 4
        assert needed <= self._float_workspace_buffer.nbytes, "Buffer overflow"
        self.planned = True


QWEN3_8B, QWEN36_27B = ((32, 8, 128), 512 << 20), ((24, 4, 256), 384 << 20)


@pytest.mark.parametrize(
    ("model", "width", "batch", "fits"),
    [
        (QWEN36_27B, 64, 48, False),
        (QWEN36_27B, 64, 4, True),
        (QWEN36_27B, 16, 48, True),
        (QWEN3_8B, 129, 64, False),
        (QWEN3_8B, 1025, 16, False),
        (QWEN3_8B, 1025, 2, True),
    ],
)
def test_a_capture_gets_a_larger_workspace_only_if_it_needs_one(model, width, batch, fits):
    heads, stock_bytes = model
    stock, planner = on_device(stock_bytes, torch.uint8), planner_of(width)
    wrappers = {size: Capturing(stock, width) for size in (batch, batch - 1)}
    for size, wrapper in wrappers.items():
        tables = [on_device(size + 1)] * 4
        planner.plan_for(wrapper)(*tables, *heads, 1, custom_mask=on_device(9, torch.bool))

    largest, smaller = (wrapper._float_workspace_buffer for wrapper in wrappers.values())
    assert all(wrapper.planned for wrapper in wrappers.values())
    assert (largest is stock) is fits
    assert smaller is largest


@pytest.mark.parametrize(
    ("kernels", "dispatch_reason", "served"),
    [("fa2", None, True), ("fa2", "SLIDING_WINDOW", False), ("auto", None, False)],
)
def test_a_second_wrapper_or_other_kernels_keep_flashinfers_plan(kernels, dispatch_reason, served):
    backend = SimpleNamespace(prefill_backend=kernels, dispatch_reason=dispatch_reason)
    assert flashinfer.ReplayPlanner.serves(backend) is served
