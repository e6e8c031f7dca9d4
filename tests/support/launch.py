"""Real releases of SGLang, patched or stock, and the CPU environments that run them."""

import functools
import hashlib
import os
import shutil
from pathlib import Path

from patchkit import series as all_series
from patchkit import wheels
from patchkit.environments import installer
from patchkit.environments.selection import runtime_for
from patchkit.files import File, FolderFiles, inside, write_changes
from patchkit.remote.caching import cached
from patchkit.remote.environ import cache_dir
from patchkit.workspace import Workspace
from tests.support.ssh import make_venv

RELEASES = (
    *("0.5.11", "0.5.12", "0.5.12.post1", "0.5.13", "0.5.13.post1", "0.5.14", "0.5.15"),
    *("0.5.15.post1", "0.5.16", "0.5.17", "0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22"),
    *("0.5.23", "1.0.1"),
)
CHECKOUT = Workspace(Path(__file__).parents[2])
TREES = cache_dir() / "test-trees"


@functools.cache
def stock_tree(version):
    def unpack(folder):
        wheel = wheels.Wheel(wheels.fetch(version))
        write_changes(folder, {path: wheel.get(path) for path in wheel.paths()})

    return cached(TREES / version, unpack)


def patched_tree(version, series=("ddtree",), edits=None):
    """A folder that holds sglang/. Trees share their files, so never write to one.

    `edits` plants faults: {path in the package: (old text, new text)}.
    """
    stock = stock_tree(version)
    if not series and not edits:
        return stock
    stack = all_series.resolve(CHECKOUT, series)
    key = hashlib.sha256(repr((all_series.fingerprint(stack), edits)).encode()).hexdigest()

    def build(folder):
        tree = inside(all_series.plan(FolderFiles(stock), stack, version=version).tree)
        for path, (old, new) in (edits or {}).items():
            text = tree.get(path).data.decode()
            assert old in text, f"{path} does not hold {old!r}"
            tree.put(path, File(text.replace(old, new).encode()))
        shutil.copytree(stock / "sglang", folder / "sglang", copy_function=os.link)
        write_changes(folder / "sglang", tree.changes)

    return cached(TREES / f"{version}-{key[:16]}", build)


def runtime(version, series=("ddtree",), edits=None):
    """Always on the CPU."""
    return runtime_for(patched_tree(version, series, edits))


def run_inside(runtime, script, *arguments, **options):
    """What a script prints when it runs on the tree; it must succeed."""
    result = runtime.run([script, *arguments], **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]
    return result.stdout


def launching_venv(host, version):
    """A venv on a test host, with this release installed and the CPU environment's packages."""
    python = runtime(version, series=()).python
    venv = make_venv(host.home / "venv", python=python.resolve())
    packages = installer.site_packages(python.parent.parent)
    (venv.site / "rest.pth").write_text(f"import site; site.addsitedir({str(packages)!r})\n")
    abi = venv.site.parent.name.removeprefix("python")
    venv.uv("install", "--no-deps", wheels.fetch(version, abi))
    (host.home / ".cache").mkdir()  # Otherwise the host trains toy models of its own.
    (host.home / ".cache" / "patchkit").symlink_to(cache_dir())
    return venv
