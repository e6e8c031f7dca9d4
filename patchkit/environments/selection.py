"""Chooses where on this machine a tree is launched."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from patchkit import progress
from patchkit.environments.cpu import cpu_python
from patchkit.errors import BadInput
from patchkit.launch.runtime import Runtime
from patchkit.remote import processes
from patchkit.remote.jobs import devices
from patchkit.workspace import cache_dir

_ASK_VERSION = "import importlib.metadata as m; print(m.version('sglang'))"


def runtime_for(
    folder: Path,
    *,
    version: str | None = None,
    requires_python: str = "",
    python: Path | None = None,
    gpu: str | None = None,
    needs_room: bool = True,
) -> Runtime:
    """A runtime for the folder that holds `sglang/`.

    It uses `python` if given; else a GPU, if an environment at hand has one and SGLang `version`
    (whose compiled dependencies the tree needs); else a CPU environment of patchkit's own.
    """
    tree, cache = folder.resolve(), cache_dir() / "launch"
    if not (tree / "sglang" / "__init__.py").is_file():
        raise BadInput(f"{folder} holds no sglang package", "`patchkit pull` makes a snapshot.")
    if python:
        return devices.runtime_of(_interpreter(python), tree, cache, gpu, needs_room)
    gpus = devices.list_gpus()
    if gpu is not None:
        devices.pick_gpu(gpus, gpu)
    if gpus and version and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        if found := _gpu_python(version):
            return devices.runtime_of(found, tree, cache, gpu, needs_room)
        missing = f"no active environment has sglang {version} with a torch that sees the GPU"
        if gpu is not None:
            raise BadInput(missing, "name one with --python.")
        progress.warn(f"{missing}; using the CPU. --python names another environment.")
    return Runtime(cpu_python(tree / "sglang", requires_python), tree, cache)


def _interpreter(path: Path) -> Path:
    """Not resolved: a virtual environment's Python is a link to one without its packages."""
    python = (path / "bin" / "python" if path.is_dir() else path).absolute()
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise BadInput(f"there is no Python at {path}", "--python takes a venv or its Python.")
    return python


def _gpu_python(version: str) -> Path | None:
    active = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    for place in dict.fromkeys(filter(None, [sys.executable, *active, shutil.which("python3")])):
        with suppress(BadInput):
            python = _interpreter(Path(place))
            installed = processes.run([str(python), "-c", _ASK_VERSION], timeout=60, cwd="/").stdout
            same = installed.strip().partition("+")[0] == version.partition("+")[0]
            if same and devices.has_gpu(python):
                return python
    return None
