"""What `doctor` compares: a host's packages, their CUDA builds, its GPUs and its disk."""

from __future__ import annotations

import csv
import mmap
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from patchkit.errors import PatchkitError
from patchkit.remote.package.install import PACKAGE
from patchkit.remote.session import Session

# Compiled against one CUDA release, without always saying so in their version.
_COMPILED = ("sglang-kernel", "sgl-kernel", "flashinfer-jit-cache")
_GPU_FIELDS = ("index", "name", "compute_cap", "memory.total", "driver_version")
# torch.cuda.get_arch_list() gives nothing where no GPU is usable; the build's own list does.
_ASK_TORCH = "import torch; print(torch.version.cuda and torch._C._cuda_getArchFlags() or '')"


def gather(session: Session) -> dict[str, Any]:
    installed: dict[str, metadata.Distribution] = {}
    for found in metadata.distributions():
        # The first on the path is the one that Python imports.
        installed.setdefault(re.sub(r"[-_.]+", "-", found.metadata["Name"] or "").lower(), found)
    version = package = None
    with suppress(PatchkitError):
        version, package = session.install.version, session.install.package
    archs, torch_error = _torch_archs() if "torch" in installed else ([], None)
    gpus, gpu_error = _gpus()
    return {
        "python": platform.python_version(),
        "executable": sys.executable,
        "machine": platform.machine(),
        "sglang": version,
        "package": package and str(package),
        "shadowed": [str(copy) for copy in _copies() if package and copy != package],
        "requires": (installed[PACKAGE].requires or []) if PACKAGE in installed else [],
        "packages": {name: found.version or "" for name, found in installed.items()},
        "cuda": {name: b for name, found in installed.items() if (b := _cuda_build(name, found))},
        "torch_archs": archs,
        "torch_error": torch_error,
        "gpus": gpus,
        "gpu_error": gpu_error,
        "free_bytes": shutil.disk_usage(package or sys.prefix).free,
    }


def _copies() -> list[Path]:
    folders = (Path(entry, PACKAGE) for entry in sys.path)
    return sorted({folder.resolve() for folder in folders if (folder / "__init__.py").is_file()})


def _cuda_build(name: str, found: metadata.Distribution) -> str | None:
    """Such as "12.8", or "13" where only the major release shows."""
    if name == "torch":
        with suppress(OSError):
            text = Path(str(found.locate_file("torch/version.py"))).read_text()
            if stated := re.search(r"""^cuda\b.*= *["']([\d.]+)""", text, re.MULTILINE):
                return stated[1]
    if tagged := re.search(r"\+.*?cu(\d\d)(\d)", found.version or ""):
        return f"{tagged[1]}.{tagged[2]}"
    for file in (found.files or ()) if name in _COMPILED else ():
        if file.suffix == ".so" and (major := _linked_runtime(Path(file.locate()))):
            return major
    return None


def _linked_runtime(library: Path) -> str | None:
    with (
        suppress(OSError, ValueError),
        library.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if linked := re.search(rb"libcudart(?:-\w+)?\.so\.(\d+)", data):
            return linked[1].decode()
    return None


def _torch_archs() -> tuple[list[str], str | None]:
    output, error = _run([sys.executable, "-B", "-c", _ASK_TORCH], 120)
    return re.findall(r"\b(?:sm|compute)_\w+", output), error


def _gpus() -> tuple[list[dict[str, str]], str | None]:
    if not shutil.which("nvidia-smi"):
        return [], None
    query = [f"--query-gpu={','.join(_GPU_FIELDS)}", "--format=csv,noheader,nounits"]
    output, error = _run(["nvidia-smi", *query], 30)
    gpus = []
    for line in filter(str.strip, output.splitlines()):
        row = next(csv.reader([line], skipinitialspace=True))
        if len(row) == len(_GPU_FIELDS) and not re.search("ERR!|Error|reset|lost", line):
            gpus.append(
                dict(zip(("index", "name", "capability", "mib", "driver"), row, strict=True))
            )
        else:  # A failed GPU shows as a sentence among the rows, even with exit status 0.
            error = line.strip()
    return gpus, error


def _run(command: list[str], seconds: int) -> tuple[str, str | None]:
    """What the command printed, and its last words if it failed."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
            cwd="/",
        )
    except subprocess.TimeoutExpired:
        return "", f"no answer in {seconds} s"
    said = (done.stdout + done.stderr).strip().splitlines() or [f"exit status {done.returncode}"]
    return done.stdout, said[-1] if done.returncode else None
