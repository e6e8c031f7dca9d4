"""Chooses where on this machine a tree is launched."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from patchkit import progress
from patchkit.environments.cpu import cpu_python
from patchkit.errors import BadInput
from patchkit.remote import processes
from patchkit.remote.environ import cache_dir
from patchkit.remote.errors import indent
from patchkit.remote.jobs import devices
from patchkit.remote.sglang.runtime import Runtime

_ASK_VERSION = "import importlib.metadata as m; print(m.version('sglang'))"


def runtime_for(
    folder: Path,
    *,
    version: str | None = None,
    requires_python: str = "",
    python: Path | None = None,
    needs: devices.DeviceNeeds | None = None,
) -> Runtime:
    """A runtime for the folder that holds `sglang/`.

    It uses `python` if given; else a GPU, if an environment at hand has one and SGLang `version`
    (whose compiled dependencies the tree needs); else a CPU environment of patchkit's own.
    """
    tree, cache = folder.resolve(), cache_dir() / "launch"
    if not (tree / "sglang" / "__init__.py").is_file():
        raise BadInput(f"{folder} holds no sglang package", "`patchkit pull` makes a snapshot.")
    needs = needs or devices.DeviceNeeds()
    if python:
        return devices.runtime_of(_interpreter(python), tree, cache, needs, progress.warn)
    cards, _ = devices.list_cards()
    if needs.gpu is not None:
        devices.choose_cards(cards, needs)
    if cards and version and (needs.gpu or os.environ.get("CUDA_VISIBLE_DEVICES") != ""):
        found, reason = _gpu_python(version, "0" if needs.gpu else None)
        if found:
            return devices.runtime_of(found, tree, cache, needs, progress.warn)
        if needs.gpu is not None:
            raise BadInput(f"cannot use --gpu {needs.gpu}: {reason}", "name a venv with --python.")
        lines = [*map(str, cards), "--python names another environment."]
        progress.warn(f"using the CPU, since {reason}\n{indent(lines)}")
    return Runtime(cpu_python(tree / "sglang", requires_python), tree, cache)


def _interpreter(path: Path) -> Path:
    """The Python at `path`.

    Symlinks are kept, since a venv's Python links to one without the venv's packages.
    """
    python = (path / "bin" / "python" if path.is_dir() else path).absolute()
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise BadInput(f"there is no Python at {path}", "--python takes a venv or its Python.")
    return python


def _gpu_python(version: str, visible: str | None) -> tuple[Path | None, str]:
    """An active environment with this release and a usable GPU, or why there is none."""
    reason = f"no active environment has sglang {version}"
    active = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    for place in dict.fromkeys(filter(None, [sys.executable, *active, shutil.which("python3")])):
        with suppress(BadInput):
            python = _interpreter(Path(place))
            installed = processes.run([str(python), "-c", _ASK_VERSION], timeout=60, cwd="/").stdout
            if installed.strip().partition("+")[0] == version.partition("+")[0]:
                if not (why := devices.why_no_gpu(python, visible)):
                    return python, ""
                reason = f"the torch of {python} cannot use the GPUs: {why}"
    return None, reason
