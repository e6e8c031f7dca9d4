"""Write the GPU kit: `python -m gpu_kit.build [FOLDER]`. Needs x86-64 Linux and a package index."""

from __future__ import annotations

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

from gpu_kit.runner.releases import OLDEST, RELEASES, Release
from patchkit.errors import BadInput, CheckFailed, PatchkitError, Unreachable

SOURCE = Path(__file__).parent
PROJECT = SOURCE.parent
LIMIT_MIB = 56
# Best first: pip does not derive older manylinux tags from a new one. SGLang needs glibc 2.34.
TARGET = [
    *("--only-binary=:all:", "--python-version=3.12", "--implementation=cp"),
    *(f"--platform=manylinux_2_{minor}_x86_64" for minor in range(34, 16, -1)),
    "--platform=manylinux2014_x86_64",
]


def pinned_names(file: Path) -> set[str]:
    return {canonicalize_name(name) for name in re.findall(r"(?m)^([\w.-]+)==", file.read_text())}


def _pip(*arguments: str | Path) -> None:
    done = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise Unreachable(
            f"pip {arguments[0]} failed:\n{done.stderr[-1500:]}",
            "build the kit on a machine that reaches a package index.",
        )


def drop_rust_programs(wheel: Path) -> None:
    """They take 20 MiB of the kit, and SGLang runs without them."""
    rust = re.compile(r"sglang/srt/.*rust.*\.so\b")
    whole = wheel.rename(wheel.with_suffix(".whole"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(wheel, "w") as target:
        for entry in source.infolist():
            if rust.match(entry.filename):
                continue
            content = source.read(entry)
            if entry.filename.endswith(".dist-info/RECORD"):
                lines = content.decode().splitlines(keepends=True)
                content = "".join(line for line in lines if not rust.match(line)).encode()
            target.writestr(entry, content)
    whole.unlink()


def add_wheels(folder: Path, release: Release) -> None:
    pins = [SOURCE / f"pins/{name}.txt" for name in ("kit", release.version)]
    _pip("download", *TARGET, "--no-deps", "-d", folder, *(f"-r{file}" for file in pins))
    drop_rust_programs(next(folder.glob("sglang-*.whl")))
    _pip("wheel", "--no-deps", "-w", folder, PROJECT)
    needed = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    provided = pinned_names(SOURCE / "pins/image.txt").union(*map(pinned_names, pins))
    with tempfile.TemporaryDirectory() as downloads:
        _pip("download", *TARGET, "-d", downloads, *needed)
        for wheel in Path(downloads).iterdir():
            if parse_wheel_filename(wheel.name)[0] not in provided:
                shutil.move(wheel, folder)


def pack_git(archive: Path) -> None:
    """This machine's git with its loader and libraries, so that it runs on any x86-64 Linux."""
    git = shutil.which("git") or "git"
    listing = subprocess.run(["ldd", git], capture_output=True, text=True).stdout
    libraries = re.findall(r"(/\S+) \(0x", listing)
    if not any("ld-linux" in library for library in libraries):
        raise BadInput(
            f"{git} is not a program linked against glibc, so the kit cannot carry it",
            "put the git of a Linux distribution first on PATH.",
        )
    with tarfile.open(archive, "w:xz", dereference=True) as packed:
        for file in (git, *libraries):
            packed.add(file, Path(file).name)


def checked_size(folder: Path, limit_mib: float = LIMIT_MIB) -> float:
    sizes = {file: file.stat().st_size / 2**20 for file in folder.rglob("*") if file.is_file()}
    total = sum(sizes.values())
    if total > limit_mib:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        raise CheckFailed(
            f"the kit would take {total:.1f} MiB, and its limit is {limit_mib} MiB",
            f"its largest files are {', '.join(file.name for file in largest)}.",
        )
    return total


def build(kit: Path, release: Release = OLDEST) -> float:
    """Replace `kit` only once the new one is whole. Returns its size in MiB."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise BadInput("the kit carries this machine's git", "build it on x86-64 Linux.")
    if kit.exists() and not (kit / "gpu_kit/runner").is_dir():
        raise BadInput(f"{kit} exists and is not a GPU kit", "name another folder.")
    kit.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kit.parent) as staging:
        new = Path(staging, "kit")
        left_out = shutil.ignore_patterns("__pycache__", "build.py", "rehearse.py", "run.py")
        shutil.copytree(SOURCE, new / "gpu_kit", ignore=left_out)
        shutil.copy(SOURCE / "run.py", new)
        shutil.copy(PROJECT / "docs/gpu-kit.md", new / "README.md")
        pack_git(new / "git.tar.xz")
        add_wheels(new / "wheels", release)
        size = checked_size(new)
        shutil.rmtree(kit, ignore_errors=True)
        new.rename(kit)
    return size


def main() -> int:
    parser = argparse.ArgumentParser("python -m gpu_kit.build", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/gpu-kit"))
    parser.add_argument("--release", choices=RELEASES, default=OLDEST.version, help="of SGLang")
    options = parser.parse_args()
    kit = options.folder
    try:
        size = build(kit, RELEASES[options.release])
    except PatchkitError as error:
        print(f"error: {error.message}\nhint: {error.hint}", file=sys.stderr)
        return error.exit_status
    print(f"wrote {kit} ({size:.1f} MiB). On the GPU machine: python {kit}/run.py --out DIR")
    return 0


if __name__ == "__main__":
    sys.exit(main())
