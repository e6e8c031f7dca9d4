"""Count the host-device synchronisations in FlashInfer's own `plan`, from its released wheel.

Its Python runs as it is, on tensors that count each read. Only the compiled modules are mocks.
"""

import ast
import subprocess
import sys
import zipfile
from unittest import mock

import pytest
import torch

from patchkit.remote.caching import cached
from patchkit.remote.environ import cache_dir

pytestmark = pytest.mark.slow
WHEEL = "flashinfer-python==0.6.8.post1"  # What SGLang 0.5.11 pins.
reads = []


class OnDevice(torch.Tensor):
    """A tensor that stands for one on the GPU, as does whatever is computed from it."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        name = function.__name__
        to_host = name == "cpu" or (name == "to" and args[1:2] == ("cpu",))
        if to_host or name in ("item", "tolist", "__int__", "__bool__", "__index__"):
            reads.append(name)
        return result.as_subclass(torch.Tensor) if to_host else result


def on_device(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).as_subclass(OnDevice)


@pytest.fixture(scope="module")
def plan():
    def download(folder):
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, WHEEL]
        subprocess.run(pip, check=True)

    (path,) = cached(cache_dir() / "test-wheels" / WHEEL, download).glob("*.whl")
    device_torch = mock.Mock(wraps=torch, int32=torch.int32, uint8=torch.uint8)
    device_torch.zeros = lambda *args, **options: torch.zeros(*args, **options).as_subclass(
        OnDevice
    )
    mocked = (
        "canonicalize_torch_dtype PosEncodingMode get_batch_prefill_module get_quantization_module"
    )
    scope = {"torch": device_torch, **{name: mock.MagicMock() for name in mocked.split()}}
    with zipfile.ZipFile(path) as wheel:
        for file, name in (
            ("page", "get_seq_lens"),
            ("quantization/packbits", "segment_packbits"),
            ("prefill", "_compute_page_mask_indptr"),
            ("prefill", "BatchPrefillWithPagedKVCacheWrapper.plan"),
        ):
            node = ast.parse(wheel.read(f"flashinfer/{file}.py"))
            for part in name.split("."):
                node = next(each for each in node.body if getattr(each, "name", "") == part)
            node.decorator_list = []
            exec(f"from __future__ import annotations\n{ast.unparse(node)}", scope)
    return scope["plan"]


@pytest.mark.parametrize(("masked", "synchronisations"), [(False, 3), (True, 4)])
def test_a_mask_costs_flashinfers_plan_one_more_synchronisation(plan, masked, synchronisations):
    wrapper = mock.MagicMock(is_cuda_graph_enabled=False, _backend="fa2", _jit_module=None)
    wrapper.device, wrapper._kv_lens_buffer = torch.device("cpu"), on_device(0, 0)
    tables = on_device(0, 2, 4), on_device(0, 3, 8), on_device(*range(8)), on_device(1, 1)
    mask = on_device(*[True] * 16, dtype=torch.bool) if masked else None
    reads.clear()
    plan(wrapper, *tables, 2, 2, 64, 1, custom_mask=mask)
    assert len(reads) == synchronisations
