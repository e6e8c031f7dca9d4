"""A replay's plan, with the device's tensors on `meta`, where reading a value is an error."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.tree_step import common

flashinfer = common("flashinfer")


def on_device(size, dtype=torch.int32):
    return torch.empty(size, dtype=dtype, device="meta")


def test_a_padded_batch_is_planned_from_host_lengths_alone(monkeypatch):
    planned, packed = {}, []
    monkeypatch.setattr(flashinfer, "pack_mask", lambda *args: packed.append(args))
    wrapper = SimpleNamespace(
        begin_forward=object(),
        is_cuda_graph_enabled=True,
        _custom_mask_buf=on_device(999, torch.uint8),
        _mask_indptr_buf=on_device(4),
    )
    planner = flashinfer.ReplayPlanner(10, 1, lambda *_, **options: planned.update(options))
    planner.prefix_lens_cpu = torch.tensor([5, 30])
    mask = on_device(999, torch.bool)

    assert planner.plan_for(wrapper) is wrapper.begin_forward  # Capture needs the real plan.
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


@pytest.mark.parametrize(
    ("kernels", "dispatch_reason", "served"),
    [("fa2", None, True), ("fa2", "SLIDING_WINDOW", False), ("auto", None, False)],
)
def test_a_second_wrapper_or_other_kernels_keep_flashinfers_plan(kernels, dispatch_reason, served):
    backend = SimpleNamespace(prefill_backend=kernels, dispatch_reason=dispatch_reason)
    assert flashinfer.ReplayPlanner.serves(backend) is served
