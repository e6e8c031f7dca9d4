"""The scratch folder: a virtual environment in front of the image's packages, git, and caches."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpu_kit.runner import machine, releases
from gpu_kit.runner.checks import Command, RunningCheck

SCRIPTS = Path(__file__).parents[1] / "scripts"
STAND_INS = Path(__file__).parents[1] / "stand_ins"
# They would send a cache out of the scratch folder, or change what is tested.
_NOT_INHERITED = (
    *(
        "PYTHON",
        "PIP_",
        "PATCHKIT_",
        "DDTREE_",
        "SGLANG_",
        "FLASHINFER_",
        "TVM_FFI_",
        "XDG_",
        "HF_",
    ),
    *("TORCHINDUCTOR_", "TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_INTERPRET", "CUDA_CACHE_"),
)


@dataclass(frozen=True)
class KitFolder:
    root: Path
    kit: Path
    device: str

    @property
    def release(self) -> releases.Release:
        return releases.carried_by(self.kit)

    @property
    def venv(self) -> Path:
        return self.root / "env"

    @property
    def python(self) -> Path:
        return self.venv / "bin/python"

    @property
    def work(self) -> Path:
        """Emptied for each run. The environment and the caches beside it are kept."""
        return self.root / "work"

    @property
    def logs(self) -> Path:
        return self.work / "logs"

    @property
    def workspace(self) -> Path:
        return self.work / "main"

    @property
    def tree(self) -> Path:
        return self.workspace / "snapshot/tree"

    @cached_property
    def environ(self) -> dict[str, str]:
        environ = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}

        def prepend(name: str, *folders: Path) -> None:
            environ[name] = os.pathsep.join(filter(None, [*map(str, folders), environ.get(name)]))

        # pip put ninja beside the image's Python.
        prepend("PATH", self.venv / "bin", Path(sys.executable).parent)
        prepend("LIBRARY_PATH", self.root / "lib")
        if home := machine.cuda_home():
            environ["CUDA_HOME"] = str(home)
        if self.device == "cpu":
            environ["CUDA_VISIBLE_DEVICES"] = ""
        return environ | {
            "HOME": str(self.root / "home"),
            "TMPDIR": str(self.root / "tmp"),
            "PATCHKIT_CACHE": str(self.root / "cache"),
            "PYTHONPYCACHEPREFIX": str(self.root / "bytecode"),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
            # With these two, one FlashInfer module serves prefill, decode and verify. Otherwise a
            # Hopper card would first spend minutes on a FlashAttention 3 module for prefill.
            "SGLANG_FLASHINFER_USE_PAGED": "1",
            "SGLANG_FLASHINFER_USE_TENSOR_CORE": "true",
        }

    def create(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        for folder in (self.logs, self.workspace, self.root / "home", self.root / "tmp"):
            folder.mkdir(parents=True, exist_ok=True)

    def output(self, attempt: RunningCheck, command: Command, **env: str) -> tuple[int, str]:
        """Run a command. Its standard output goes to the log too."""
        with tempfile.NamedTemporaryFile("r", dir=self.root / "tmp", errors="replace") as file:
            try:
                with attempt.start(command, self.environ | env, self.work, Path(file.name)) as job:
                    status = attempt.finish(job)
            finally:
                printed = file.read()
                with attempt.log.open("a") as log:
                    log.write(printed)
        return status, printed.strip()

    def run(self, attempt: RunningCheck, command: Command, **env: str) -> str:
        """Run a command that must succeed."""
        status, printed = self.output(attempt, command, **env)
        if status:
            raise attempt.failure(f"exit status {status}")
        return printed

    def script(self, name: str, *arguments: str | Path) -> Command:
        return [self.python, SCRIPTS / f"{name}.py", *arguments]

    def patchkit(self, *arguments: str | Path, workspace: Path | None = None) -> Command:
        return [self.python, "-m", "patchkit", "-C", workspace or self.workspace, *arguments]

    def install(self, attempt: RunningCheck) -> str:
        if not self.python.exists():
            self.run(attempt, [sys.executable, "-m", "venv", "--without-pip", self.venv])
        self._install_wheels(attempt)
        self._extend_path()
        self.unpack_git()
        if home := self.environ.get("CUDA_HOME"):
            machine.add_link_libraries(self.root / "lib", Path(home))
        versions = self.run(attempt, self.script("versions"))
        return f"{versions}, {self.run(attempt, ['git', '--version'])}"

    def _install_wheels(self, attempt: RunningCheck) -> None:
        """Only those that a kept folder lacks: new file times would rebuild FlashInfer."""
        record = self.venv / "installed-wheels.txt"
        installed = record.read_text().split() if record.exists() else []
        wheels = {hashlib.sha256(w.read_bytes()).hexdigest(): w for w in self.kit.glob("wheels/*")}
        if new := [wheel for digest, wheel in wheels.items() if digest not in installed]:
            pip = [sys.executable, "-m", "pip", "--isolated", "--python", str(self.python)]
            offline = ["--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]
            self.run(
                attempt,
                [*pip, "install", *offline, "--no-compile", "--force-reinstall", *new],
                PIP_CONFIG_FILE=os.devnull,
            )
            record.write_text("\n".join(wheels))

    def _extend_path(self) -> None:
        """In a .pth file, because patchkit's launches do not pass PYTHONPATH on."""
        (packages,) = self.venv.glob("lib/python*/site-packages")
        lines = [
            f"import sys; sys.pycache_prefix = {str(self.root / 'bytecode')!r}",
            str(STAND_INS),
            *(f"import site; site.addsitedir({str(f)!r})" for f in machine.package_folders()),
            "import absent_packages; absent_packages.install()",
        ]
        (packages / "gpu_kit.pth").write_text("\n".join([*lines, ""]))

    def unpack_git(self) -> None:
        folder, wrapper = self.root / "git", self.venv / "bin/git"
        with tarfile.open(self.kit / "git.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        (loader,) = folder.glob("ld-linux*")
        # git starts its helpers from GIT_EXEC_PATH, and so comes back to this script.
        helpers = f"export GIT_EXEC_PATH={shlex.quote(str(wrapper.parent))}"
        command = shlex.join(map(str, [loader, "--library-path", folder, folder / "git"]))
        wrapper.write_text(f'#!/bin/sh\n{helpers}\nexec {command} "$@"\n')
        wrapper.chmod(0o755)
