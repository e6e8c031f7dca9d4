"""The launch rungs, on a toy server."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import toy_server
from tests.support.deploying import contents
from tests.support.ssh import wait_until
from tests.support.toy_server import SMOKE, edited, is_running, toy_series

pytestmark = pytest.mark.slow
SMOKED = {"smoke/smoke.py": SMOKE}
ENGINE, ARGUMENTS = "srt/engine.py", "srt/server_args.py"
HANGS = edited(ENGINE, "return os, time", "time.sleep(600)")


def statuses(report):
    return [rung["status"] for rung in report["rungs"][3:]]


def test_a_pass_names_its_rungs_and_device_and_leaves_nothing_behind(toy, launch, tmp_path):
    toy_series(toy, own=SMOKED)
    before = contents(toy.package, skip=())
    (scratch := tmp_path / "tmp").mkdir()
    report = launch(env={"TOY_PIDS": str(tmp_path / "pids"), "TMPDIR": str(scratch)})
    assert report["smoke"]["detail"] == "the answer is right"
    assert report["arguments"]["detail"] == "1 accepted, 1 refused"
    receipt = report["receipt"]
    assert receipt["rungs"] == ["compile", "names", "import", "arguments", "start", "smoke"]
    assert (receipt["device"], receipt["smoked"]) == ("cpu", ["toy"])
    assert not any(map(is_running, (tmp_path / "pids").read_text().split()))
    assert contents(toy.package, skip=()) == before
    assert not list(scratch.iterdir())


def test_without_a_smoke_test_a_server_still_has_to_answer(toy, launch):
    toy_series(toy)
    assert statuses(launch()) == ["passed", "passed", "passed", "skipped"]
    toy_series(toy, edited(ENGINE, "return 42", "return 1 / 0"))
    assert "ZeroDivisionError" in launch(status=1)["start"]["problems"][0]


@pytest.mark.parametrize(
    ("files", "rung", "says"),
    [
        ({"srt/extra.py": "\n1 / 0\n"}, "import", "srt/extra.py:2: ZeroDivisionError"),
        ({"srt/extra.py": "import flashinfre\n"}, "import", "No module named 'flashinfre'"),
        ({"srt/extra.py": "import os\nos._exit(0)\n"}, "import", "Python exited"),
        (edited(ARGUMENTS, "budget < 1", "budget < 0"), "arguments", "accepted --budget 0"),
        (edited(ARGUMENTS, "budget < 1", "budget < 2"), "arguments", "refused the default flags"),
        (edited(ARGUMENTS, "--budget must be", "not"), "arguments", "without naming '--budget'"),
        (edited(ARGUMENTS, "ValueError", "KeyError"), "arguments", "crashed on --budget 0"),
        (edited(ENGINE, "return os, time", "raise OSError('no weights')"), "start", "no weights"),
        (edited(ENGINE, "42", "41"), "smoke", "the answer was 41"),
        (edited(ENGINE, "return 42", "os._exit(1)"), "smoke", "died during /generate"),
    ],
)
def test_a_fault_fails_its_own_rung_and_earns_no_receipt(toy, launch, files, rung, says):
    toy_series(toy, files, SMOKED)
    report = launch(status=1)
    assert [one["name"] for one in report["rungs"] if one["status"] == "failed"] == [rung]
    assert says in report[rung]["problems"][0]
    assert len(report["rungs"]) == 7
    assert (report["passed"], report["receipt"]) == (False, None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('return "the answer is right"', "return False"),
        ('return "the answer is right"', "raise SystemExit(0)"),
        ("return Setup(", "return 1 / 0, Setup("),
    ],
)
def test_a_smoke_test_that_goes_wrong_is_no_pass(toy, launch, old, new):
    toy_series(toy, own={"smoke/smoke.py": SMOKE.replace(old, new)})
    assert launch(status=1)["smoke"]["status"] == "failed"


def test_a_module_that_only_a_gpu_host_can_import_is_noted_as_not_shown(toy, launch):
    files = edited("srt/cuda_only.py", "BACKEND", "OTHER")
    toy_series(toy, files | {"srt/mine.py": "import flashinfer\n", "srt/extra.py": ""})
    rung = launch()["import"]
    assert (rung["status"], rung["detail"]) == ("passed", "1 of 3 modules")
    assert "stock SGLang fails here too" in rung["notes"][0]
    assert "has no flashinfer" in rung["notes"][1]


def test_a_tree_that_changes_during_the_launch_gets_no_receipt(toy, toy_python):
    edit = '(launch.runtime.tree / "sglang/srt/extra.py").write_text(""); return "done"'
    toy_series(toy, own={"smoke/smoke.py": SMOKE.replace('return "the answer is right"', edit)})
    assert "changed during" in toy("verify", "--launch", "--python", toy_python, status=3).stderr
    assert not list(toy.root.glob(".patchkit/receipts/*"))


def test_a_server_that_never_comes_up_is_stopped_at_the_time_out(toy, launch, tmp_path):
    toy_series(toy, HANGS)
    report = launch("--timeout", "4", status=1, env={"TOY_PIDS": str(tmp_path / "pids")})
    assert "not up after 4 s" in report["start"]["problems"][0]
    assert not any(map(is_running, (tmp_path / "pids").read_text().split()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_server_is_stopped_however_patchkit_ends(toy, toy_python, tmp_path, number):
    toy_series(toy, HANGS)
    pids = tmp_path / "pids"
    (scratch := tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "patchkit", "verify", "--launch", "--python", toy_python],
        cwd=toy.root,
        env=os.environ | {"TOY_PIDS": str(pids), "TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: pids.exists() and pids.read_text())
        process.send_signal(number)
    assert process.returncode in (128 + number, -signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))
    assert number == signal.SIGKILL or not list(scratch.iterdir())
    assert not list(toy.root.glob(".patchkit/receipts/*"))


def test_an_active_environment_with_a_gpu_is_used_with_no_cpu_adaptation(toy, launch, tmp_path):
    site = toy_server.make_environment(tmp_path / "cuda", gpu=True)
    (site / "sglang-1.2.3.dist-info").mkdir()
    (site / "sglang-1.2.3.dist-info/METADATA").write_text("Name: sglang\nVersion: 1.2.3\n")
    cards = "0, GPU-a, 900, NVIDIA RTX A6000\n1, GPU-b, 40000, NVIDIA RTX PRO 6000"
    told = tmp_path / "told.json"
    tell = f"import json; json.dump(server.generate([1]), open({str(told)!r}, 'w')); return 'told'"
    smoke = SMOKE.replace('return "the answer is right"', tell)
    toy_series(toy, {"srt/extra.py": ""}, {"smoke/smoke.py": smoke})
    env = {
        "PATH": toy_server.fake_nvidia_smi(tmp_path / "bin", cards),
        "VIRTUAL_ENV": str(tmp_path / "cuda"),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "TRITON_INTERPRET": "1",
    }
    report = launch(python=None, env=env)
    assert report["receipt"]["device"] == "cuda"
    assert report["device_name"] == "NVIDIA RTX PRO 6000"
    seen = json.loads(told.read_text())
    assert seen["environ"]["CUDA_VISIBLE_DEVICES"] == "1"
    assert "TRITON_INTERPRET" not in seen["environ"]
    assert not {"--device", "--dtype", "--attention-backend"} & set(seen["argv"])
    toy_series(toy, {"srt/extra.py": "import sgl_kernel\n"})  # A stand-in on a CPU.
    assert "sgl_kernel" in launch(python=None, env=env, status=1)["import"]["problems"][0]
