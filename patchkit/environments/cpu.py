"""Builds and caches the environments in which SGLang runs on a CPU.

One folder holds torch and the packages that every release uses. A virtual environment for
each generation of SGLang adds its own packages in front of those. SGLang itself is in neither.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet

from patchkit import progress
from patchkit.environments import installer
from patchkit.environments.installer import InstallFailed
from patchkit.errors import BadInput
from patchkit.remote.caching import cached
from patchkit.remote.environ import cache_dir
from patchkit.remote.sglang.cpu_shim.releases import asks_platform_about_triton

TORCH = "torch==2.13.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
PYTHONS = ("3.12", "3.11", "3.13")  # Those for which every pinned package has a wheel.
REQUIREMENTS = Path(__file__).parent / "requirements"


def cpu_python(package: Path, requires_python: str = "") -> Path:
    """The Python of an environment that can run this `sglang` folder, built if need be."""
    if sys.platform != "linux":
        raise BadInput("Triton, and so a launch, needs Linux", "launch on a host, with --on HOST.")
    versions = [version for version in PYTHONS if version in SpecifierSet(requires_python)]
    shared = _shared(versions, requires_python)
    pins = REQUIREMENTS / _pins_for(package)

    def build(venv: Path) -> None:
        installer.make_venv(installer.python_of(shared).resolve(), venv)
        installer.install_pins(venv, pins, "installing Triton and transformers")
        own = installer.site_packages(venv)
        # Relative, so that the cache can be moved.
        (own / "shared.pth").write_text(
            os.path.relpath(installer.site_packages(shared), own) + "\n"
        )
        installer.check_imports(venv, "torch", "triton", "transformers")

    return installer.python_of(_cached(f"{shared.name}-{pins.stem}-{_digest(pins)}", build))


def _pins_for(package: Path) -> str:
    if not asks_platform_about_triton(package):
        return "earlier.txt"
    kernel = package / "kernels/ops/attention/fla/l2norm.py"
    has_block_pointers = kernel.is_file() and b"make_block_ptr" in kernel.read_bytes()
    return "middle.txt" if has_block_pointers else "later.txt"


def _shared(versions: Sequence[str], requires_python: str) -> Path:
    """The folder with torch, for one of these versions of Python."""
    pins = REQUIREMENTS / "shared.txt"
    name = f"{TORCH.replace('==', '-')}-{_digest(pins)}"
    if not _has_python_version(_root() / name, versions):
        name += "-" + "-".join(versions)  # Only then does a release get a torch of its own.

    def build(venv: Path) -> None:
        pythons = list(installer.find_pythons(versions))
        if not pythons:
            raise BadInput(
                f"no Python here suits both this SGLang ({requires_python or 'any'}) "
                f"and the CPU environment ({', '.join(sorted(PYTHONS))})",
                "install one, or name an environment that has SGLang's dependencies with --python.",
            )
        _install_torch(venv, pythons, pins)

    return _cached(name, build)


def _has_python_version(venv: Path, versions: Sequence[str]) -> bool:
    return not venv.is_dir() or any((venv / "lib" / f"python{v}").is_dir() for v in versions)


def _install_torch(venv: Path, pythons: Sequence[Path], pins: Path) -> None:
    """Install a CPU build of torch if an index has one; else PyPI's, with its CUDA libraries."""
    cpu_build = ["--no-deps", f"{TORCH}+cpu"]
    index = os.environ.get("PATCHKIT_TORCH_INDEX") or TORCH_CPU_INDEX
    attempts = [(python, cpu_build) for python in pythons]
    attempts.append((pythons[0], [*cpu_build, "--index-url", index, "--retries", "1"]))

    def attempt(python: Path, torch: Sequence[str]) -> InstallFailed | None:
        """Install this torch, and return its error if it fails.

        Any other package's error is raised.
        """
        shutil.rmtree(venv)
        installer.make_venv(python, venv)
        try:
            installer.install(venv, *torch)
        except InstallFailed as error:
            return error
        installer.install_pins(venv, pins, "installing the server's packages")
        try:
            installer.check_imports(venv, "torch")
        except InstallFailed as error:
            return error
        return None

    with progress.task("building the CPU environment, once; installing torch"):
        if any(attempt(python, torch) is None for python, torch in attempts):
            return
        progress.warn("found no working CPU build of torch; installing the CUDA build, about 5 GB")
        # `==` would match a CPU build again.
        if error := attempt(pythons[0], [TORCH.replace("==", "===")]):
            raise error


def _cached(name: str, build: Callable[[Path], None]) -> Path:
    venv = _root() / name
    if venv.is_dir() and not installer.python_of(venv).exists():  # Its Python was uninstalled.
        shutil.rmtree(venv, ignore_errors=True)
    waiting = partial(progress.note, "waiting for another patchkit to build the CPU environment")
    return cached(venv, build, waiting)


def _root() -> Path:
    return cache_dir() / "environments"


def _digest(pins: Path) -> str:
    lines = [line for line in pins.read_text().splitlines() if not line.startswith("#")]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:8]
