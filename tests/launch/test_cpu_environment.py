"""Building the CPU environment, with the real pip and indexes of tiny wheels on disk."""

import os
import subprocess
import sys
import zipfile

import pytest

from patchkit.environments import cpu
from patchkit.environments.cpu import TORCH, cpu_python
from patchkit.environments.installer import InstallFailed
from patchkit.errors import BadInput
from tests.support import small

pytestmark = pytest.mark.slow
VERSION = TORCH.partition("==")[2]
OWN_PYTHON = "{}.{}".format(*sys.version_info)


def publish(index, name, version, source="", requires=None):
    folder, info = index / name, f"{name}-{version}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"{source}\nVERSION = {version!r}\n")
        wheel.writestr(
            f"{info}/METADATA", metadata + (f"Requires-Dist: {requires}\n" * bool(requires))
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    links = (f'<a href="{file.name}">{file.name}</a>' for file in folder.glob("*.whl"))
    (folder / "index.html").write_text("".join(links))


def says(python, code):
    return subprocess.check_output([python, "-I", "-c", code], text=True).strip()


@pytest.fixture
def pypi(tmp_path, monkeypatch):
    """An index whose torch is the CUDA build. PyTorch's own, which starts empty, is beside it."""
    index = tmp_path / "pypi"
    publish(index, "torch", VERSION, "import cudalibs", requires="cudalibs")
    for name in ("cudalibs", "fastapi", "triton", "transformers"):
        publish(index, name, "1")
    pins = {"shared.txt": "fastapi==1", "earlier.txt": "triton==1\ntransformers==1"}
    small.write(tmp_path / "pins", pins | {"later.txt": "triton==1\ntransformers==2"})
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_INDEX_URL", index.as_uri())
    monkeypatch.setenv("PATCHKIT_TORCH_INDEX", (tmp_path / "pytorch").as_uri())
    monkeypatch.setenv("PATCHKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu, "REQUIREMENTS", tmp_path / "pins")
    monkeypatch.setattr(cpu, "PYTHONS", (OWN_PYTHON,))
    return index


def test_generations_share_one_cpu_torch_and_a_failed_build_is_not_kept(pypi, tmp_path):
    publish(tmp_path / "pytorch", "torch", f"{VERSION}+cpu")
    later = small.write(tmp_path / "later", {"srt/platforms/interface.py": "supports_triton = 1"})
    with pytest.raises(InstallFailed, match="transformers==2"):
        cpu_python(later)
    publish(pypi, "transformers", "2")
    ask = "import torch, transformers; print(transformers.VERSION, torch.VERSION, torch.__file__)"
    old, new = (says(cpu_python(tree), ask).split() for tree in (tmp_path / "earlier", later))
    assert (old[0], new[0], old[1]) == ("1", "2", f"{VERSION}+cpu")
    assert old[1:] == new[1:]


def test_a_cpu_build_that_does_not_import_gives_way_to_torch_with_its_dependencies(pypi, tmp_path):
    publish(pypi, "torch", f"{VERSION}+cpu", "raise OSError('libgomp is missing')")
    assert says(cpu_python(tmp_path), "import torch; print(torch.VERSION)") == VERSION


def test_a_release_that_no_python_here_suits_is_refused(pypi, tmp_path):
    with pytest.raises(BadInput, match=r">=3\.99"):
        cpu_python(tmp_path, ">=3.99")
