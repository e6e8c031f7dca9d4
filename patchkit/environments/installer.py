"""Finds Pythons, and makes virtual environments with them."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from patchkit import progress
from patchkit.errors import PatchkitError
from patchkit.remote import processes
from patchkit.remote.logs import telling_lines

OnLine = Callable[[str], None]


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
    """Make a venv without pip: Debian's Python cannot add pip, and the folder stays movable."""
    _call(
        f"{python} cannot make a virtual environment", python, "-m", "venv", "--without-pip", folder
    )


def python_of(venv: Path) -> Path:
    return venv / "bin" / "python"


def site_packages(venv: Path) -> Path:
    return next(venv.glob("lib/python*/site-packages"))


def install(venv: Path, *arguments: str | Path, on_line: OnLine | None = None) -> None:
    """Install into `venv` with patchkit's own pip and the user's pip configuration."""
    pip = [sys.executable, "-m", "pip", "--python", str(python_of(venv)), "install"]
    # Compiling all of torch takes a minute; Python compiles the tenth that is used.
    options = ["--no-compile", "--no-input", "--no-user", "--only-binary", ":all:"]
    failure = "pip could not install the CPU environment"
    _call(failure, *pip, *options, *arguments, on_line=on_line)


def install_pins(venv: Path, pins: Path, label: str) -> None:
    """Install exactly the packages of a requirements file, with a progress bar."""
    total = sum(not line.startswith("#") for line in pins.read_text().splitlines())
    with progress.task(label, total) as advance:

        def count(line: str) -> None:
            advance(line.startswith(("Collecting ", "Processing ")))

        install(venv, "--no-deps", "--requirement", pins, on_line=count)


def check_imports(venv: Path, *modules: str) -> None:
    names = ", ".join(modules)
    _call(f"the CPU environment cannot import {names}", python_of(venv), "-c", f"import {names}")


def _call(failure: str, *command: str | Path, on_line: OnLine | None = None) -> None:
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environ["PYTHONSAFEPATH"] = "1"
    log = []
    with processes.supervised(
        list(map(str, command)), env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or ():
            log.append(line)
            if on_line:
                on_line(line)
        status = process.wait()
    if status:
        raise InstallFailed(
            "\n  ".join([failure, *telling_lines("".join(log), limit=8)]),
            "nothing was kept. Check the network, pip's settings and the free disk space (3 GB), "
            "or name an environment that has SGLang's dependencies with --python.",
        )
