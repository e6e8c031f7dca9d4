"""Real hosts, whose torch and nvidia-smi are small programs that answer as the real ones do."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from patchkit.files import File
from patchkit.remote.machine_facts import Gpu, MachineFacts
from patchkit.workflows.doctor.findings import findings
from tests.support import small
from tests.support.deploying import configure
from tests.support.fake_sglang import build_wheel
from tests.support.ssh import Network, make_venv

A6000 = "0, NVIDIA RTX A6000, 8.6, 49140, 580.65.06"
BLACKWELL = "0, NVIDIA RTX PRO 6000, 12.0, 97887, 580.65.06"
LOST = "Unable to determine the device handle for GPU1: 0000:02:00.0: Unknown Error"


def install(site, name, version, files, requires=""):
    info = f"{name}-{version}.dist-info"
    small.write(site, files)
    metadata = f"Name: {name}\nVersion: {version}\n{requires}"
    record = "".join(f"{path},,\n" for path in (*files, f"{info}/METADATA", f"{info}/RECORD"))
    small.write(site / info, {"METADATA": metadata, "RECORD": record})


def gpu_host(network, name, *, torch, cuda, archs, smi):
    host = network.add(name)
    site = make_venv(host.home / "venv").site
    package = {f"sglang/{path}": text for path, text in small.PACKAGE.items()}
    pins = 'Requires-Dist: torch==2.11.0\nRequires-Dist: ray; extra == "ray"\n'
    install(site, "sglang", "1.2.3", package, pins)
    code = f"from . import version\nclass _C:\n    _cuda_getArchFlags = lambda: {archs!r}\n"
    files = {"torch/__init__.py": code, "torch/version.py": f"cuda: str = {cuda!r}\n"}
    install(site, "torch", torch, files)
    install(site, "sglang_kernel", "0.4.2", {"sgl_kernel/ops.so": b"\x7fELF\0libcudart.so.13\0"})
    script = f"#!/bin/sh\ncat <<END\n{smi}\nEND\n"
    small.write(host.home, {"bin/nvidia-smi": File(script.encode(), executable=True)})
    return site


@pytest.mark.ssh
@pytest.mark.slow
def test_hosts_stand_side_by_side_and_each_fault_has_a_fix(patchkit, tmp_path, monkeypatch):
    with Network(tmp_path / "network") as network:
        monkeypatch.setenv("PATCHKIT_SSH", network.ssh_command)
        gpu_host(network, "ct129", torch="2.11.0", cuda="13.0", archs="sm_80 sm_90", smi=A6000)
        smi = f"{BLACKWELL}\n{LOST}"
        site = gpu_host(network, "ct200", torch="2.9.1+cu128", cuda="12.8", archs="sm_90", smi=smi)
        small.write(site, {"old.pth": str(small.source(tmp_path / "checkout"))})

        assert "torch       2.11.0 (CUDA 13.0)" in patchkit("doctor", "ct129").stdout
        well, ill = json.loads(patchkit("doctor", "ct129", "ct200", "--json", status=1).stdout)
        partial = patchkit("doctor", "ct129", "nowhere", status=4).stdout

    assert well["findings"] == [] and well["summary"]["gpu 0"].startswith("NVIDIA RTX A6000, sm_86")
    expected = [
        f"shadows {tmp_path}/checkout/sglang",
        "mixed CUDA builds: torch is for CUDA 12.8, sglang-kernel for CUDA 13",
        LOST,
        "no code for NVIDIA RTX PRO 6000 (sm_120)",
        "torch is 2.9.1+cu128, and SGLang pins torch==2.11.0",
    ]
    for text, finding in zip(expected, ill["findings"], strict=True):
        assert text in finding["problem"] and finding["fix"]
    assert "RTX A6000" in partial and "nowhere: not examined" in partial


@pytest.mark.parametrize(
    ("archs", "capability", "driver", "says"),
    [
        ("sm_80", "8.6", "580.1", None),
        ("sm_86", "8.0", "580.1", "no code"),
        ("sm_90 compute_90", "12.0", "580.1", None),
        ("sm_100a sm_100", "12.0", "580.1", "no code"),
        ("sm_100a", "10.3", "580.1", "no code"),
        ("sm_80", "8.6", "570.1", "too old"),
    ],
)
def test_a_card_needs_code_and_a_driver_that_it_can_run(archs, capability, driver, says):
    gpus = [Gpu("0", "card", capability, "1", driver)]
    torch = {"torch": "2.11.0"}, {"torch": "13.0"}, archs.split(), None
    facts = MachineFacts(
        "3.12.1", "python", "x86_64", "1", "sglang", [], [], *torch, gpus, None, 1 << 40
    )
    assert [says in finding.problem for finding in findings(facts)] == ([True] if says else [])


@pytest.mark.slow
def test_compilers_are_checked_in_the_hosts_env_and_a_fix_runs_in_a_uv_venv(patchkit, tmp_path):
    venv, uv = tmp_path / "venv", os.path.join(os.path.dirname(sys.executable), "uv")
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, venv], check=True)
    site = next(venv.glob("lib/*/site-packages"))
    torch = {
        "torch/__init__.py": "raise OSError('no libcudnn')",
        "torch/version.py": "cuda = '13.0'",
    }
    install(site, "torch", "2.11.0", torch)
    install(site, "flashinfer_python", "0.6", {})
    install(site, "sglang", "0.9", {"sglang/__init__.py": ""}, "Requires-Dist: sglang==1.0\n")
    mismatch = (
        "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 580"
    )
    programs = {
        "bin/nvidia-smi": f"echo '{A6000}'; echo '{mismatch}'; exit 18",
        "bin/uv": f'exec {uv} "$@"',
        "cuda/bin/nvcc": "echo 'Cuda compilation tools, release 12.4, V12.4.131'",
    }
    small.write(
        tmp_path, {p: File(f"#!/bin/sh\n{t}\n".encode(), True) for p, t in programs.items()}
    )
    configure(patchkit, "box", exec=["env", f"PATH={tmp_path}/bin:/bin"], python=venv)

    def examine():
        [report] = json.loads(patchkit("doctor", "box", "--json", status=1).stdout)
        return {finding["problem"]: finding["fix"] for finding in report["findings"]}

    with patchkit.workspace.config_file.open("a") as config:
        config.write(f'env = {{ CUDA_HOME = "{tmp_path}/cuda" }}\n')
    found = examine()
    assert "nvcc is of CUDA 12.4, and torch of CUDA 13.0" in found
    assert all(line in "".join(found) for line in mismatch.splitlines())
    assert ("ninja is neither" in "".join(found)) != os.path.exists("/bin/ninja")

    links = ["--no-index", "--find-links", build_wheel(tmp_path / "wheels").parent, "--no-cache"]
    subprocess.run(
        [*shlex.split(found["sglang is 0.9, and SGLang pins sglang==1.0"]), *links], check=True
    )
    (tmp_path / "cuda/bin/nvcc").unlink()
    small.write(venv, {"bin/ninja": File(b"", True)})
    problems = "".join(examine())
    assert "there is no nvcc" in problems
    assert "pins" not in problems and "ninja" not in problems
