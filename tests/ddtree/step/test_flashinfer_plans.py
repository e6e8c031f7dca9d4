"""A replay's plan, with the device's tensors on `meta`, where reading a value is an error."""

from types import SimpleNamespace

import torch

from tests.support.tree_step import common

flashinfer = common("flashinfer")


def on_device(size, dtype=torch.int32):
    return torch.empty(size, dtype=dtype, device="meta")


def test_a_padded_batch_is_planned_from_host_lengths_alone(monkeypatch):
    planned, packed = {}, []
    monkeypatch.setattr(flashinfer, "pack_mask", lambda *args: packed.append(args))
    wrapper = SimpleNamespace(
        begin_forward=None,
        _custom_mask_buf=on_device(999, torch.uint8),
        _mask_indptr_buf=on_device(4),
    )
    backend = SimpleNamespace(
        get_cuda_graph_seq_len_fill_value=lambda: 1,
        ddtree_host_plan=lambda *_, **options: planned.update(options),
        prefill_cuda_graph_metadata={3: [wrapper]},
    )
    flashinfer.ReplayPlans(backend, width=10).host_prefix_lens = torch.tensor([5, 30])
    mask = on_device(999, torch.bool)

    wrapper.begin_forward(on_device(4), on_device(4), custom_mask=mask)

    assert {name: torch.as_tensor(value).tolist() for name, value in planned.items()} == {
        "qo_indptr_host": [0, 10, 20, 30],
        "kv_indptr_host": [0, 15, 55, 66],
        "kv_lens_host": [15, 40, 11],
        "max_q_len": 10,
        "max_kv_len": 40,
    }
    assert [args[0] is mask for args in packed] == [True]
