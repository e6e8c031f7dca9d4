"""Finds Pythons, and makes virtual environments with them."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from patchkit.errors import PatchkitError
from patchkit.launch import processes
from patchkit.launch.logs import telling_lines


class InstallFailed(PatchkitError):
    """venv, pip or a check of their work failed."""


def find_pythons(versions: Sequence[str]) -> Iterator[Path]:
    """A working interpreter for each of these versions that has one, patchkit's own first."""
    own = "{}.{}".format(*sys.version_info)
    if own in versions:
        yield Path(sys.executable)
    for version in versions:
        if version != own and (python := next(_interpreters(version), None)):
            yield python


def _interpreters(version: str) -> Iterator[Path]:
    name, home = f"python{version}", Path.home()
    managed = [
        *Path(os.environ.get("PYENV_ROOT", home / ".pyenv")).glob(f"versions/*/bin/{name}"),
        *home.glob(f".local/share/uv/python/*/bin/{name}"),
    ]
    for python in filter(None, [shutil.which(name), *sorted(managed)]):
        # pyenv's shims exist for versions that they then refuse to run.
        if processes.run([str(python), "-I", "-c", "import venv"], timeout=60).returncode == 0:
            yield Path(python)


def make_venv(python: Path, folder: Path) -> None:
    """Without pip: Debian's Python cannot seed one, and the folder stays movable."""
    _call(
        f"{python} cannot make a virtual environment", python, "-m", "venv", "--without-pip", folder
    )


def python_of(venv: Path) -> Path:
    return venv / "bin" / "python"


def site_packages(venv: Path) -> Path:
    return next(venv.glob("lib/python*/site-packages"))


def install(venv: Path, *arguments: str | Path) -> None:
    """patchkit's own pip installs there, with the user's pip configuration."""
    pip = [sys.executable, "-m", "pip", "--python", str(python_of(venv)), "install"]
    # Compiling all of torch takes a minute; Python compiles the tenth that is used.
    options = ["--no-compile", "--no-input", "--no-user", "--only-binary", ":all:"]
    _call("pip could not install the CPU environment", *pip, *options, *arguments)


def check_imports(venv: Path, *modules: str) -> None:
    names = ", ".join(modules)
    _call(f"the CPU environment cannot import {names}", python_of(venv), "-c", f"import {names}")


def _call(failure: str, *command: str | Path) -> None:
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environ["PYTHONSAFEPATH"] = "1"
    result = processes.run(list(map(str, command)), timeout=None, env=environ)
    if result.returncode:
        raise InstallFailed(
            "\n  ".join([failure, *telling_lines(result.stdout + result.stderr, limit=8)]),
            "nothing was kept. Check the network, pip's settings and the free disk space (3 GB), "
            "or name an environment that has SGLang's dependencies with --python.",
        )
