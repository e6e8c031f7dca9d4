"""What the machine has: its card, its packages, and what nvcc needs in order to link."""

from __future__ import annotations

import ctypes
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from gpu_kit.runner.checks import Failed

_ASK_TORCH = """
import json, torch
card = torch.cuda.get_device_properties(0)
print(json.dumps([card.name, f"{card.major}.{card.minor}", card.total_memory / 2**30]))
"""


@dataclass(frozen=True)
class KitCard:
    name: str
    capability: str  # As "9.0".
    gib: float

    @property
    def major(self) -> int:
        return int(self.capability.partition(".")[0])


H100 = KitCard("NVIDIA H100", "9.0", 79.2)  # What a rehearsal plans for.


def find_card() -> KitCard:
    """Asked in another process, so that this one holds no memory on the card."""
    done = subprocess.run([sys.executable, "-B", "-c", _ASK_TORCH], capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr.strip().rpartition("\n")[2])
    return KitCard(*json.loads(done.stdout.splitlines()[-1]))


def package_folders() -> list[Path]:
    return [Path(entry) for entry in sys.path if entry.endswith("-packages")]


def cuda_home() -> Path | None:
    """nvcc's own answer: FlashInfer and tvm-ffi guess from its path, which a wrapper misleads."""
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not nvcc:
        return None
    plan = subprocess.run(
        [nvcc, "--dryrun", "-x", "cu", "-c", "/dev/null"], capture_output=True, text=True
    )
    top = re.search(r"(?m)^#\$ TOP=(.*)", plan.stderr)
    return Path(top[1]).resolve() if top else None


def add_link_libraries(folder: Path, home: Path) -> None:
    """Give the linker `libcudart.so` and `libcuda.so`, which a toolkit from pip lacks."""
    folder.mkdir(exist_ok=True)
    places = [home / "lib64", home / "lib", *(each / "nvidia" for each in package_folders())]
    runtimes = (file for place in places for file in sorted(place.glob("**/libcudart.so.*")))
    for name, found in (("libcudart.so", next(runtimes, None)), ("libcuda.so", _driver())):
        (folder / name).unlink(missing_ok=True)
        if found:
            (folder / name).symlink_to(found)
    if not (folder / "libcuda.so").exists():  # No GPU: an empty library lets the modules link.
        empty = ["-shared", "-x", "c++", "/dev/null", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["c++", *empty, "-o", folder / "libcuda.so"], check=True)


def _driver() -> Path | None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return Path(re.findall(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0])
