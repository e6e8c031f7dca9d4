"""The runner's own logic, with small real commands in place of the checks."""

import os
import sys
import threading
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpu_kit.runner import commands, main
from gpu_kit.runner.checks import Check, CheckRunner, Failed
from gpu_kit.runner.machine import H100
from gpu_kit.runner.plan import CheckPlan, Options
from gpu_kit.runner.report import ReportFiles, verdict
from gpu_kit.runner.scratch import KitFolder

HANG = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


def python(code):
    def run(attempt):
        with attempt.start([sys.executable, "-c", code], os.environ, attempt.log.parent) as process:
            if attempt.finish(process):
                raise attempt.failure("it failed")
        return "fine"

    return run


@pytest.fixture
def execute(tmp_path):
    def run_all(checks, jobs=1, seconds=600):
        (tmp_path / "logs").mkdir()
        report = ReportFiles(tmp_path, tmp_path / "logs", checks, "# Heading", lambda: "The end.")
        with report.kept_current(0.05):
            CheckRunner(checks, tmp_path / "logs", report.announce).execute(jobs, seconds)
        return {check.name: check.status for check in checks}

    return run_all


def test_a_run_goes_on_past_failures_and_leaves_out_only_what_needs_them(execute, tmp_path):
    broken = Check("broken", 1, python("raise SystemExit('the cause')"))
    checks = [
        broken,
        Check("raises", 2, lambda _: 1 / 0),
        Check("dependent", 2, python(""), needs=[broken]),
        Check("later", 3, python(""), after=[broken]),
    ]
    assert list(execute(checks, jobs=2).values()) == ["failed", "failed", "not run", "passed"]
    assert verdict(checks) == (1, "FAILED: 2 failed, 1 not run, 1 passed")
    report = (tmp_path / "report.md").read_text()
    for text in ("      the cause", "ZeroDivisionError", "`dependent` not run: it needs broken"):
        assert text in report
    assert sorted(file.name for file in tmp_path.iterdir()) == ["logs", "logs.zip", "report.md"]


def test_the_time_limit_ends_the_command_and_is_no_pass(execute, tmp_path):
    def hang(attempt):
        with attempt.start([sys.executable, "-c", HANG], os.environ, tmp_path) as process:
            hang.process = process
            attempt.finish(process)

    checks = [Check("slow", 1, hang), Check("last", 2, python(""))]
    assert execute(checks, seconds=0.5) == {"slow": "not run", "last": "not run"}
    assert hang.process.poll() is not None
    assert verdict(checks)[0] == 3


def test_a_check_that_hangs_fails_and_leaves_time_for_the_next(execute):
    checks = [Check("hangs", 1, python(HANG), limit=0.3), Check("next", 2, python(""))]
    assert execute(checks) == {"hangs": "failed", "next": "passed"}


def test_the_report_and_the_logs_are_on_disk_while_a_check_runs(execute, tmp_path):
    def look(attempt):
        attempt.log.write_text("half-way")
        for _ in range(1000):
            time.sleep(0.02)
            with zipfile.ZipFile(tmp_path / "logs.zip") as logs:
                if "second.log" in logs.namelist() and logs.read("second.log") == b"half-way":
                    return (tmp_path / "report.md").read_text()
        raise Failed("the log never reached the archive")

    checks = [Check("first", 1, python("")), Check("second", 2, look), Check("third", 3, str)]
    assert execute(checks)["second"] == "passed"
    for text in ("INCOMPLETE", "`first` passed", "`second` running", "`third` not run"):
        assert text in checks[1].detail


def test_a_check_can_start_early_and_wait_for_the_gpu(execute):
    started, order = threading.Event(), []

    def hold(_attempt):
        assert started.wait(60)
        order.append("holder")
        return ""

    def wait(attempt):
        started.set()
        attempt.wait_for([holder])
        order.append("waiter")
        return ""

    holder = Check("holder", 2, hold)
    execute([holder, Check("waiter", 3, wait)], jobs=2)
    assert order == ["holder", "waiter"]


def planned(device="cuda", long=False):
    scratch = KitFolder(Path("scratch"), Path("kit"), device)
    return CheckPlan(scratch, H100, Options(long, device == "cuda", "flashinfer")).checks


@pytest.mark.parametrize(("device", "long"), [("cuda", False), ("cuda", True), ("cpu", False)])
def test_every_check_comes_after_those_that_it_waits_for(device, long):
    checks = planned(device, long)
    assert len({check.name for check in checks}) == len(checks)
    for at, check in enumerate(checks):
        assert {*check.needs, *check.after} <= set(checks[:at])


def test_a_gpu_run_verifies_both_models_on_both_backends_before_it_times_steps():
    names = [check.name for check in planned()]
    first_timed = min(at for at, name in enumerate(names) if name.startswith("steps-"))
    assert {name for name in names[:first_timed] if name.startswith("verify-")} == {
        f"verify-{toy}-{backend}"
        for toy in ("dense", "hybrid")
        for backend in ("triton", "flashinfer")
    }


def test_a_stage_runs_alone_with_what_it_needs():
    def names(stages=(), patterns=()):
        return [check.name for check in main.select(planned(), stages, patterns)]

    assert names([1]) == ["install", "kernels"]
    assert not {"kernels", "toy-dense", "push"} & set(names([3]))
    assert {"apply", "compile-flashinfer-256", "steps-qwen3-8b-plain"} <= set(names([3]))
    assert names(patterns=["push"])[-2:] == ["verify-dense-triton", "push"]
    with pytest.raises(Failed, match="no check is called psuh"):
        names(patterns=["psuh"])


def test_a_scratch_folder_must_be_the_kits_own_and_free(tmp_path):
    (tmp_path / "work").mkdir()
    with ExitStack() as stack:
        with pytest.raises(Failed, match="holds other files"):
            main.claim_scratch(stack, tmp_path)
        main.claim_scratch(stack, tmp_path / "new")
        with pytest.raises(Failed, match="another run"):
            main.claim_scratch(stack, tmp_path / "new")
        temporary = main.claim_scratch(stack, None)
    assert not temporary.exists()


def verified(status="passed", device="cuda", problem=""):
    covered = f"{commands.GRAMMAR}, {commands.REFERENCE}"
    smoke = {"name": "smoke", "status": status, "detail": covered, "problems": [problem]}
    return {"passed": status != "failed", "device": device, "rungs": [smoke]}


GRAPHS = "Capture cuda graph end. Time elapsed: 1 s."


@pytest.mark.parametrize(
    ("report", "log", "says"),
    [
        (verified("failed", problem="off by 0.4"), GRAPHS, "off by 0.4"),
        (verified(device="cpu"), GRAPHS, "ran on cpu"),
        (verified("skipped"), GRAPHS, "without running the smoke test"),
        (verified(), "", "no captured CUDA graph"),
    ],
)
def test_a_launch_passes_only_on_the_gpu_under_graphs(report, log, says):
    assert commands.judge_launch(verified(), GRAPHS, "cuda")
    with pytest.raises(Failed, match=says):
        commands.judge_launch(report, log, "cuda")


@pytest.mark.parametrize(
    ("covered", "says"), [(commands.GRAMMAR, "did not compare"), (commands.REFERENCE, "no request")]
)
def test_a_launch_that_left_out_the_drafters_reference_or_the_grammar_fails(covered, says):
    report = verified()
    report["rungs"][0]["detail"] = covered
    with pytest.raises(Failed, match=says):
        commands.judge_launch(report, GRAPHS, "cuda")


def test_a_planted_fault_must_fail_on_the_answers():
    wrong = f"{commands.WRONG_ANSWERS}: off by 0.4"
    assert "off by 0.4" in commands.judge_fault(verified("failed", problem=wrong), "cuda")
    with pytest.raises(Failed, match="passed a tree with a fault"):
        commands.judge_fault(verified(), "cuda")
    with pytest.raises(Failed, match="not on the answers"):
        commands.judge_fault(verified("failed", problem="the server died"), "cuda")
