"""A launch plugin that sends a server down SGLang's CUDA path on a CPU, in the kit's environment.

Tensors meant for the card stay on the CPU, Triton is interpreted, and modules that nvcc would build
do nothing. So the answers are wrong, but every import, operator and module that a GPU run would ask
for is asked for. The modules' names go to the file that GPU_KIT_ASKED names.
"""

import contextlib
import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace

os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
os.environ.update(SGLANG_MAMBA_CONV_DTYPE="float16", FLASHINFER_CUDA_ARCH_LIST="9.0a")

import torch
import torchvision  # noqa: F401  It imports parts of torch that must see the truth.
import triton.language.extra.cuda
import triton.runtime.interpreter
from torch.overrides import TorchFunctionMode

from patchkit.remote.sglang.cpu_shim import interpreter
from patchkit.remote.sglang.cpu_shim.hooks import after_import, edit_where_found
from patchkit.remote.sglang.cpu_shim.shortcuts import take_shortcuts

MEMORY = 80 * 2**30
CARD = SimpleNamespace(
    name="NVIDIA H100", major=9, minor=0, total_memory=MEMORY, multi_processor_count=132
)
CARD.is_integrated, CARD.uuid = False, "0"


def on_cpu(value):
    meant_for_card = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if meant_for_card else value


class CardIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("cuda", "pin_memory", "record_stream"):
            return args[0]
        if function is torch.device:
            return function(*map(on_cpu, args[:1]))
        kwargs = {key: on_cpu(value) for key, value in (kwargs or {}).items()}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        result = function(*map(on_cpu, args), **kwargs)
        # An unbuilt module fills nothing, and 0 is always a valid index.
        blank = getattr(function, "__name__", "") in ("empty", "empty_like", "new_empty")
        return result.detach().zero_() if blank and not result.requires_grad else result


class Idle(contextlib.nullcontext):
    """A stream, an event or a device's context."""

    cuda_stream = 0

    def __init__(self, *_args, **_options):
        super().__init__(self)

    def query(self):
        return True

    def _nothing(self, *_args):
        pass

    record = wait = wait_stream = wait_event = synchronize = _nothing


class Unbuilt:
    """A module of nvcc's. Only the two whose output is used as an index compute it."""

    def __init__(self, name):
        with open(os.environ["GPU_KIT_ASKED"], "a") as file:
            print(name, file=file)

    def clamp_position(self, out, lengths):
        out.copy_((lengths - 1).clamp(min=0))

    def resolve_future_token_ids(self, ids, known):
        ids.copy_(known[(-ids).clamp(min=0)].where(ids < 0, ids))

    def __getattr__(self, _name):
        return lambda *_args, **_options: [0]


def pretend():
    answers = {
        **dict.fromkeys(["set_device", "empty_cache", "synchronize", "_lazy_init"]),
        **dict.fromkeys(["is_available", "is_bf16_supported"], True),
        **dict.fromkeys(["current_device", "memory_allocated", "is_current_stream_capturing"], 0),
        **dict.fromkeys(["max_memory_allocated", "memory_reserved", "reset_peak_memory_stats"], 0),
        "device_count": 1,
        "get_device_capability": (CARD.major, CARD.minor),
        "get_device_name": CARD.name,
        "get_device_properties": CARD,
        "mem_get_info": (MEMORY, MEMORY),
        "graph_pool_handle": (0, 0),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "StreamContext", "Event", "stream", "current_stream", "device"):
        setattr(torch.cuda, name, Idle)
    spec = importlib.util.spec_from_file_location(
        "graphs", Path(__file__).parents[1] / "support/graphs.py"
    )
    tree = os.environ.pop("PATCHKIT_SHIM_TREE")  # Or it would install itself for a CPU server.
    spec.loader.exec_module(graphs := importlib.util.module_from_spec(spec))
    os.environ["PATCHKIT_SHIM_TREE"] = tree
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.StandInGraph, graphs.capture
    torch.cpu.device = Idle
    torch.get_device_module = lambda *_: torch.cuda
    torch.Tensor.is_cuda = property(lambda _: True)
    CardIsCpu().__enter__()


def leave_flashinfer_unbuilt(module):
    module.JitSpec.build_and_load = lambda spec: Unbuilt(spec.name)


def leave_sglang_unbuilt(module):
    module.load_jit = lambda *key, **_options: Unbuilt("_".join(map(str, key)))


def any_device_is_hopper(module):
    module.get_compute_capability = lambda _device: (CARD.major, CARD.minor)


interpreter.take_first_config(triton.runtime.autotuner)
interpreter.type_comparisons_as_bool(triton.runtime.interpreter)
interpreter.index_with_any_numpy(triton.runtime.interpreter)
take_shortcuts(triton.runtime.interpreter)
# The interpreter has no launches that overlap.
triton.language.extra.cuda.gdc_wait = triton.language.extra.cuda.gdc_launch_dependents = tuple
after_import("flashinfer.jit.core", leave_flashinfer_unbuilt)
after_import("flashinfer.utils", any_device_is_hopper)
after_import("sglang.jit_kernel.utils", leave_sglang_unbuilt)
after_import("sglang.kernels.jit.utils.compile.loader", leave_sglang_unbuilt)
FLA = "sglang.*.attention.fla."
for module, old, new in (
    ("sglang.srt.distributed.parallel_state", r'"cuda": "nccl"', '"cuda": "gloo"'),
    ("sglang.srt.platforms.*", r'"nccl"', '"gloo"'),
    ("sglang.srt.utils.*", r'"CUDA"\)', '"CPU")'),
    ("sglang.srt.model_executor.*", r"input_embeds\.bfloat16\(\)", "input_embeds"),
    ("sglang.*.mamba_state_scatter_triton", r"\.is_cuda\b", ".is_cpu"),
    (FLA + "layernorm_gated", r"= _get_sm_count\(device\)", "= 1"),
    (FLA + "chunk_delta_h", r"\bi_t\.to\(tl\.int64\)", "i_t"),
    (FLA + "op", r"(?m)^( *)(exp|exp2|log|log2) = (tl\.[\w.]+)$", r"\1\2 = lambda x: \3(x)"),
):
    edit_where_found(module, old, new)
pretend()
