"""Rehearse the kit on a CPU, in a copy of the image's environment, with no network and no git.

Options that are not listed here go to the kit's run.py.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from patchkit.environments.installer import find_pythons

PINS = Path(__file__).parent / "pins/image.txt"
# In namespaces of its own, which leaves the rest of this machine as it is.
_ISOLATE = """
set -e
ip link set lo up
for git in $(which -a git); do mount --bind /dev/null "$git"; done
exec "$@"
"""


def image_python(folder: Path) -> Path:
    """A Python 3.12 that holds exactly the pinned packages. The first call downloads 3 GB."""
    uv, own = [sys.executable, "-m", "uv", "--quiet", "--system-certs"], folder / "bin/python"
    if not own.exists():
        python = str(next(find_pythons(["3.12"]), "3.12"))  # Given a version, uv fetches it.
        subprocess.run([*uv, "venv", "--python", python, folder], check=True)
    subprocess.run([*uv, "pip", "sync", "--python", own, PINS], check=True)
    return own.absolute()


def isolated(command: list[str]) -> list[str]:
    unshare = ["unshare", "--map-root-user", "--net", "--mount"]
    return [*unshare, "sh", "-c", _ISOLATE, "sh", *command]


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m gpu_kit.rehearse", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--kit", type=Path, default=Path("build/gpu-kit"))
    parser.add_argument("--image", type=Path, default=Path("build/gpu-image"), help="the venv")
    parser.add_argument("--out", default="build/gpu-rehearsal")
    options, others = parser.parse_known_args()
    if missing := [tool for tool in ("unshare", "ip") if not shutil.which(tool)]:
        parser.error(f"{missing[0]} is not on PATH; install util-linux and iproute2")
    try:
        python = image_python(options.image)
    except subprocess.CalledProcessError:
        parser.error("uv could not make the environment, which needs Python 3.12 and an index")
    run = [str(python), str(options.kit / "run.py"), "--device", "cpu", "--out", options.out]
    command = isolated([*run, *others])
    os.execvp(command[0], command)


if __name__ == "__main__":
    sys.exit(main())
