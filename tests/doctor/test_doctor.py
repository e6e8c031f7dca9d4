"""Real hosts, whose torch and nvidia-smi are small programs that answer as the real ones do."""

import json

import pytest

from patchkit.files import File
from patchkit.workflows.doctor.facts import Facts, Gpu
from patchkit.workflows.doctor.findings import findings
from tests.support import small
from tests.support.ssh import Network, make_venv

A6000 = "0, NVIDIA RTX A6000, 8.6, 49140, 580.65.06"
BLACKWELL = "0, NVIDIA RTX PRO 6000, 12.0, 97887, 580.65.06"
LOST = "Unable to determine the device handle for GPU1: 0000:02:00.0: Unknown Error"


def install(site, name, version, files, requires=""):
    info = f"{name}-{version}.dist-info"
    small.write(site, files)
    metadata = f"Name: {name}\nVersion: {version}\n{requires}"
    small.write(site / info, {"METADATA": metadata, "RECORD": "".join(f"{p},,\n" for p in files)})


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
    facts = Facts("3.12.1", "python", "x86_64", "1", "sglang", [], [], *torch, gpus, None, 1 << 40)
    assert [says in finding.problem for finding in findings(facts)] == ([True] if says else [])
