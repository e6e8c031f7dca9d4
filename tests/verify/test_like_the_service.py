"""A launch on a host gets the environment, cards and flags that its service would."""

import json
import os

import pytest

from patchkit.files import File
from tests.support import small, toy_server
from tests.support.deploying import configure
from tests.support.ssh import make_venv
from tests.support.toy_server import toy_series

pytestmark = pytest.mark.slow
CARDS = "0, GPU-a, 48000, NVIDIA RTX A6000\n1, GPU-b, 48001, NVIDIA RTX A6000"
# It starts a second server, as a comparison with plain decoding does, and tells what both saw.
SMOKE = """\
import json, os, shutil
from patchkit.launch.smoke import Setup


def prepare(launch):
    built = []
    launch.cached("toy", built.append)
    return Setup(launch.model or "toy", ["--speculative-algorithm", "TOY"], state=built)


def smoke(launch, server, setup):
    with launch.runtime.server("toy") as plain:
        seen = {"served": server.generate([1]), "plain": plain.generate([1])}
    kernel = launch.runtime.tree / "sglang/jit/add.cuh"
    seen |= {"ninja": shutil.which("ninja", path=seen["served"]["environ"]["PATH"])}
    seen |= {"kernel": [str(kernel), kernel.stat().st_mtime_ns], "built": bool(setup.state)}
    seen |= {"draft": launch.draft}
    json.dump(seen, open(os.environ["TELL"], "w"))
    return "told"
"""


@pytest.fixture
def box(toy, tmp_path):
    """A host with two cards. As under ssh, its venv's bin/ is not on its PATH."""
    venv = toy_server.install_in(make_venv(tmp_path / "box"), gpu=True)
    small.write(venv.root, {"bin/ninja": File(b"", True)})
    toy_server.fake_nvidia_smi(tmp_path / "tools", CARDS)
    toy_series(toy, {"jit/add.cuh": "// one\n"}, {"smoke/smoke.py": SMOKE})
    return venv


@pytest.fixture
def launch_on(toy, box, launch, tmp_path):
    def run(*arguments, env="", status=0, **settings):
        toy.workspace.config_file.unlink(missing_ok=True)
        path = f"PATH={tmp_path}/tools:/usr/bin:/bin"
        configure(toy, "box", exec=["env", path], python=box.root, **settings)
        with toy.workspace.config_file.open("a") as config:
            config.write(f'[hosts.box.env]\nTELL = "{tmp_path}/told"\n{env}\n')
        report = launch("--on", "box", *arguments, python=None, status=status)
        return report, status or json.loads((tmp_path / "told").read_text())

    return run


def test_every_server_gets_the_hosts_env_the_venvs_tools_and_the_users_flags(launch_on, box):
    flags = ["--tp", "2", "--speculative-x", "1", "--api-key", "hunter2"]
    report, seen = launch_on("--", *flags, env='CUDA_HOME = "/opt/cuda"')
    assert seen["ninja"] == f"{box.root}/bin/ninja"
    for server in (seen["served"], seen["plain"]):
        assert server["environ"]["CUDA_HOME"] == "/opt/cuda"
        assert server["environ"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert " ".join(flags) in " ".join(seen["served"]["argv"])
    assert "--tp 2 --api-key" in " ".join(seen["plain"]["argv"])
    receipt = report["receipt"]
    assert (receipt["card"], receipt["ranks"]) == ("NVIDIA RTX A6000", 2)
    assert receipt["flags"] == [*flags[:-1], "***"]


@pytest.fixture
def service(box, tmp_path):
    """The settings of a stopped service, which a script starts."""
    for name in ("big", "small"):
        small.write(tmp_path / "models" / name, {"config.json": "{}"})
    script = f"""#!/bin/sh
export CUDA_HOME=/opt/theirs HF_HOME=/data/hf HOME=/nonexistent
cd {tmp_path}
exec {box.python} -m sglang.launch_server --model-path models/big --tp 2 --port 8000 \\
  --api-key hunter2 --speculative-algorithm DFLASH --speculative-draft-model-path models/small \\
  --speculative-draft-model-quantization unquant --page-size 64
"""
    small.write(tmp_path, {"start.sh": File(script.encode(), True)})
    return {"restart": [tmp_path / "start.sh"]}


def test_the_services_variables_hold_unless_the_hosts_env_says_otherwise(launch_on, service):
    _, seen = launch_on(env='HF_HOME = "/mine"', **service)
    environ = seen["served"]["environ"]
    assert (environ["CUDA_HOME"], environ["HF_HOME"]) == ("/opt/theirs", "/mine")
    assert environ["HOME"] != "/nonexistent"
    assert "--tp" not in seen["served"]["argv"]


def test_like_service_takes_its_models_and_flags_but_not_its_key(launch_on, service, tmp_path):
    report, seen = launch_on("--like-service", "--", "--page-size", "1", **service)
    receipt, models = report["receipt"], tmp_path / "models"
    assert (receipt["model"], seen["draft"]) == (f"{models}/big", f"{models}/small")
    kept = "--tp 2 --speculative-draft-model-quantization unquant --page-size 1"
    assert " ".join(receipt["flags"]) == kept
    assert f"{models}/big --speculative-algorithm TOY {kept} --host" in " ".join(
        seen["served"]["argv"]
    )
    assert seen["served"]["environ"]["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_bench_like_the_service_still_sizes_its_own_pools(toy, launch_on, service, tmp_path):
    small.edit(tmp_path / "start.sh", "--page-size 64", "--max-running-requests 48")
    tell = "def prepare(launch, request):\n    raise ValueError([launch.model, *launch.flags])\n"
    own = {"smoke/smoke.py": SMOKE, "smoke/bench.py": tell}
    toy_series(toy, {"jit/add.cuh": ""}, own)
    launch_on(**service)
    said = toy("bench", "--on", "box", "--like-service", status=1).stderr
    assert "big', '--tp', '2', '--speculative-draft-model-quantization', 'unquant']" in said
    assert "left out: --port --api-key --speculative-algorithm --max-running-requests" in said


def test_like_service_needs_a_service(toy, box):
    for place, says in [(["--on", box.root], "no single launch command"), ([], "needs --on")]:
        assert says in toy("verify", "--launch", "--like-service", *place, status=2).stderr


def test_the_import_check_of_push_has_the_launchs_environment(toy, box, launch_on, service):
    needy = (
        "import os, shutil\nos.environ['CUDA_HOME'], os.environ['TELL'], shutil.which('ninja')[0]\n"
    )
    toy_series(toy, {"jit/add.cuh": "", "srt/needy.py": needy}, {"smoke/smoke.py": SMOKE})
    launch_on(**service)
    assert "import" not in toy("push", "box", "--no-restart").stderr


def test_push_warns_when_the_host_has_another_card_than_the_receipt(toy, launch_on, tmp_path):
    launch_on()
    assert "A6000" not in toy("push", "box", "--dry-run").stderr
    toy_server.fake_nvidia_smi(tmp_path / "tools", "0, GPU-a, 90000, NVIDIA RTX PRO 6000")
    warning = toy("push", "box", "--dry-run").stderr
    assert "it has NVIDIA RTX PRO 6000, and this tree was launched on NVIDIA RTX A6000" in warning


def test_a_second_run_rebuilds_no_toy_and_only_a_changed_kernel(toy, launch_on):
    (_, first), (_, second) = launch_on(), launch_on()
    assert (first["built"], second["built"]) == (True, False)
    assert first["kernel"] == second["kernel"]  # ninja goes by the path and the time.
    small.edit(toy.package / "jit/add.cuh", "one", "two")
    path, time = launch_on()[1]["kernel"]
    assert path == first["kernel"][0] and time > first["kernel"][1]
    assert not os.path.exists(path)


def test_the_time_out_holds_for_a_server_that_the_smoke_test_starts(toy, launch_on):
    hang = "time.sleep(0 if 'TOY' in __import__('sys').argv else 600)"
    small.edit(toy.package / "srt/engine.py", "return os, time", hang)
    report, _ = launch_on("--timeout", "8", status=1)
    assert "not up after 8 s" in report["smoke"]["problems"][0]


@pytest.mark.parametrize(
    ("torch", "why"),
    [
        (toy_server.fake_torch(False), "a build without CUDA"),
        (
            toy_server.fake_torch(False)
            + "    def init(): raise RuntimeError('The NVIDIA driver is\\ntoo old')\n"
            + "class version:\n    cuda = '13.0'\n",
            "The NVIDIA driver is too old",
        ),
    ],
)
def test_cards_that_torch_cannot_use_are_named_with_the_reason(toy, box, launch_on, torch, why):
    (box.site / "torch.py").write_text(torch)
    assert launch_on()[0]["receipt"]["card"] is None
    warning = toy("verify", "--launch", "--on", "box").stderr
    assert why in warning and "GPU 1 (NVIDIA RTX A6000" in warning


def test_a_bad_env_table_is_refused(toy):
    for line, says in [('"A B" = "1"', "not a variable's name"), ("A = true", "must be a string")]:
        toy.workspace.config_file.write_text(f"[hosts.box.env]\n{line}\n")
        assert says in toy("doctor", "box", status=2).stderr
