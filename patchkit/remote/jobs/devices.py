"""Which device an environment can launch on."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from patchkit.errors import BadInput, Refused
from patchkit.launch.runtime import Runtime
from patchkit.remote import processes
from patchkit.remote.logs import telling_lines

ROOM_MIB = 3 * 1024  # A CUDA context, small models and their graphs.

_ASK_TORCH = "import torch; print(torch.cuda.is_available())"


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    free_mib: int
    name: str

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.free_mib} MiB free)"


def list_gpus() -> list[Gpu]:
    """From nvidia-smi: asking torch for free memory would itself take some from every card."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["--query-gpu=index,uuid,memory.free,name", "--format=csv,noheader,nounits"]
    gpus = []
    for line in processes.run(["nvidia-smi", *query], timeout=120).stdout.splitlines():
        fields = [field.strip() for field in line.split(",", 3)]
        if len(fields) == 4 and fields[0].isdigit():  # A failed card prints a sentence.
            index, uuid, free, name = fields
            gpus.append(Gpu(index, uuid, int(free) if free.isdigit() else 0, name))
    return gpus


def pick_gpu(gpus: list[Gpu], wanted: str | None, needs_room: bool = True) -> Gpu:
    """The one asked for; else, of those that CUDA_VISIBLE_DEVICES allows, the emptiest."""
    listing = "; ".join(map(str, gpus)) or "no GPU"
    if wanted is not None:
        for gpu in gpus:
            if wanted in (gpu.index, gpu.uuid):
                return gpu
        raise BadInput(f"there is no GPU {wanted}: nvidia-smi lists {listing}", "correct --gpu.")
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is not None:
        gpus = [gpu for gpu in gpus if {gpu.index, gpu.uuid} & set(allowed.split(","))]
    best = max(gpus, key=lambda gpu: gpu.free_mib, default=None)
    if best is None or (needs_room and best.free_mib < ROOM_MIB):
        raise Refused(
            f"no GPU has {ROOM_MIB} MiB free: {listing}",
            "a launch could starve what runs there. Free one, or choose it anyway with --gpu.",
        )
    return best


def has_gpu(python: Path) -> bool:
    """Whether this Python's torch can use a GPU. Fails if it has no working torch."""
    result = processes.run([str(python), "-c", _ASK_TORCH], timeout=600, cwd="/")
    if result.returncode:
        raise BadInput(
            "\n  ".join([f"{python} cannot import torch", *telling_lines(result.stderr, 1)]),
            "a launch needs SGLang's dependencies in that environment.",
        )
    return result.stdout.endswith("True\n")


def runtime_of(
    python: Path, tree: Path, cache: Path, gpu: str | None = None, needs_room: bool = True
) -> Runtime:
    """An existing environment: on a GPU if its torch has one, else on the CPU with the shims."""
    if not has_gpu(python):
        if gpu is not None:
            raise BadInput(
                f"--gpu {gpu} was given, but the torch of {python} sees no GPU",
                "`patchkit doctor` shows its build and the driver.",
            )
        return Runtime(python, tree, cache)
    if gpus := list_gpus():
        chosen = pick_gpu(gpus, gpu, needs_room)
        return Runtime(python, tree, cache, "cuda", chosen.name, chosen.index)
    return Runtime(python, tree, cache, "cuda", "GPU", gpu)
