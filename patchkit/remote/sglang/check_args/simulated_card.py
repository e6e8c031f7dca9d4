"""Make torch report an NVIDIA card that is not there, so that SGLang takes its CUDA branches.

SGLang's own helpers for the hardware differ by release, but all of them ask `torch.cuda`, so that
is where the answers are given. No kernel can run on this card.
"""

import importlib
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from patchkit.remote.sglang.cpu_shim import cpu, hooks
from patchkit.remote.sglang.cpu_shim.standins import InertStandIn, StandInFinder

MIB, GIB = 1 << 20, 1 << 30
_CUDA_VERSION = "13.0"
_CARDS_IN_A_HOST = 8
# SGLang's CUDA branches import these, and choose other backends where they are missing.
_KERNEL_PACKAGES = ("flashinfer", "flash_attn", "cutlass", "cuda", "deep_gemm", "deep_ep")


class CardModel(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory_mib: int  # The total that nvidia-smi reports.
    multiprocessors: int


CARD_MODELS = {
    "a6000": CardModel("NVIDIA RTX A6000", (8, 6), 49140, 84),
    "a100": CardModel("NVIDIA A100-SXM4-80GB", (8, 0), 81920, 108),
    "h100": CardModel("NVIDIA H100 80GB HBM3", (9, 0), 81559, 132),
    "h200": CardModel("NVIDIA H200", (9, 0), 143771, 132),
    "b200": CardModel("NVIDIA B200", (10, 0), 183359, 148),
    "rtx-5090": CardModel("NVIDIA GeForce RTX 5090", (12, 0), 32607, 170),
    "rtx-pro-6000": CardModel("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 97887, 188),
}


@dataclass
class SimulatedCard:
    model: CardModel
    used_bytes: int = GIB  # The driver and the CUDA context, before SGLang loads anything.

    def free_and_total(self, device: object = None) -> tuple[int, int]:
        total = self.model.memory_mib * MIB
        return total - self.used_bytes, total


def simulate(model: CardModel) -> SimulatedCard:
    """Call this before SGLang is imported. It lasts as long as the process."""
    # torch's compiler looks for a GPU as it is imported, and would try to use this one.
    importlib.import_module("torch._dynamo")
    card = SimulatedCard(model)
    report_to_torch(card)
    sys.meta_path.insert(0, StandInFinder((*cpu.STAND_INS, *_KERNEL_PACKAGES), InertStandIn))
    hooks.edit_where_found(*cpu.LAZY_MODELS)
    # The one question that SGLang puts to nvidia-smi, which may be here and know another card.
    total_mib = "= torch.cuda.mem_get_info()[1] >> 20"
    hooks.edit_where_found("sglang.srt.utils.*", r"= get_nvgpu_memory_capacity\(\)", total_mib)
    return card


def report_to_torch(card: SimulatedCard) -> None:
    torch: Any = importlib.import_module("torch")
    model = card.model
    properties = SimpleNamespace(
        name=model.name,
        major=model.capability[0],
        minor=model.capability[1],
        total_memory=model.memory_mib * MIB,
        multi_processor_count=model.multiprocessors,
        is_integrated=False,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,  # Otherwise later releases ask NVML.
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": _CARDS_IN_A_HOST,
        "current_device": 0,
        "get_device_name": model.name,
        "get_device_capability": model.capability,
        "get_device_properties": properties,
        "set_device": None,
        "empty_cache": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.mem_get_info = card.free_and_total
    torch.cuda.Stream = torch.cuda.Event = InertStandIn("torch.cuda.Stream", (), {})
    torch.version.cuda = _CUDA_VERSION
    # SGLang describes the operators of sgl_kernel to torch, and a stand-in registers none.
    torch.library.register_fake = lambda name, function=None, **_: function or (lambda later: later)
