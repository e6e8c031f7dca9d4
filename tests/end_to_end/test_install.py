"""patchkit, installed as users install it, at work in an empty folder outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import small
from tests.support.deploying import find_python
from tests.support.ssh import make_venv

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def locked():
    """So that a new release of a dependency cannot fail these tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("UV_CONSTRAINT", "UV_BUILD_CONSTRAINT", "PIP_CONSTRAINT"):
            patch.setenv(name, (ROOT / "constraints.txt").as_uri())
        yield


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The working files as a git repository, an sdist of it, and the sdist's wheel."""
    folder = tmp_path_factory.mktemp("project")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
        run(*git, *arguments, cwd=folder)
    run(*UV, "build", "--python", sys.executable, cwd=folder)
    built = {kind: next(folder.glob(f"dist/*.{kind}")) for kind in ("whl", "tar.gz")}
    return {"wheel": built["whl"], "sdist": built["tar.gz"], "git": f"git+file://{folder}"}


def install(installer, source, folder, python):
    if installer == "pip":
        venv = make_venv(folder, python=python, installer="pip")
        venv.pip("install", source)
        return folder / "bin" / "patchkit"
    env = os.environ | {
        "UV_TOOL_DIR": str(folder / "tools"),
        "UV_TOOL_BIN_DIR": str(folder / "bin"),
    }
    run(*UV, "tool", "install", "--python", python, source, env=env)
    return folder / "bin" / "patchkit"


@pytest.mark.slow
def test_the_wheel_is_one_package_that_holds_the_series_and_its_kernels(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        names = set(wheel.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"patchkit"}
    for folder in ("patches", "kernels"):
        assert {f"patchkit/bundled/{folder}/{path}" for path in small.read(ROOT / folder)} <= names


LONG = pytest.mark.releases


@pytest.mark.launch
@pytest.mark.parametrize(
    ("installer", "kind", "python"),
    [
        ("uv", "wheel", "3.13"),
        pytest.param("pip", "wheel", "3.11", marks=LONG),
        pytest.param("pip", "sdist", "3.12", marks=LONG),
        pytest.param("uv", "sdist", "3.11", marks=LONG),
        pytest.param("pip", "git", "3.13", marks=LONG),
        pytest.param("uv", "git", "3.12", marks=LONG),
    ],
)
def test_an_installed_patchkit_does_the_four_commands(
    sources, wheel, tmp_path, installer, kind, python
):
    patchkit = install(installer, sources[kind], tmp_path / "tool", find_python(python))
    host, empty = make_venv(tmp_path / "host", wheel("1.0.1")), tmp_path / "empty"
    empty.mkdir()
    run(patchkit, "pull", "--from", host.root, cwd=empty)
    run(patchkit, "apply", "ddtree", cwd=empty)
    assert "smoke" in run(patchkit, "verify", "--launch", cwd=empty)
    run(patchkit, "push", host.root, cwd=empty)
    kernels = small.read(ROOT / "kernels")
    kernels = {path: file for path, file in kernels.items() if not path.startswith((".", "gpu_"))}
    assert small.read(host.package / "srt/speculative/ddtree/kernels") == kernels
