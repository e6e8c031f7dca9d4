"""try, logs and the live test."""

import json
import os
import signal

import pytest

from patchkit.remote.deploy import store
from tests.support.deploying import configure, contents, mood, report, start_patchkit, use_series
from tests.support.fake_sglang import engine
from tests.support.ssh import wait_until

pytestmark = pytest.mark.slow
LIVE_TEST = """\
def check(server):
    mood = server.get("/mood")
    return {"wrong": "failed", "vague": "undecided"}.get(mood, "passed"), f"it is {mood}"


def summary(server):
    return f"earning a {server.get('/mood')} living"
"""


def edit(toy, text):
    (toy.package / "srt/engine.py").write_text(text)


def test_each_try_replaces_the_last_and_undo_leaves_what_was_pushed(toy, local):
    toy("push", local.root)
    pushed = contents(local.site)
    for name in ("first", "second"):
        edit(toy, f"MOOD = '{name}'\n")
        assert toy("try", local.root).stderr == ""
        assert mood(local) == name
    assert "up to date" in toy("try", local.root).stdout
    status = toy("status", local.root).stdout
    assert (status.count("SCRATCH:  toy with unsaved edits"), status.count("before:")) == (1, 0)

    edit(toy, "MOOD = (\n")
    assert "does not pass `patchkit verify`" in toy("try", local.root, status=1).stderr
    assert "NOT this workspace's" in toy("status", local.root).stdout
    toy("try", local.root, "--undo")
    assert contents(local.site) == pushed
    assert "no scratch deployment" in toy("try", local.root, "--undo").stdout
    assert mood(local) == "toyed"


def test_a_push_takes_the_place_of_a_scratch_deployment(toy, local):
    toy("try", local.root)
    assert report(toy, "status", local.root)["deployment"]["scratch"]
    assert report(toy, "push", local.root)["files"] == {}
    status = report(toy, "status", local.root)
    assert (status["deployment"]["scratch"], status["history"]) == (False, [])


def test_a_scratch_deployment_pushes_nothing_out_of_a_full_history():
    full = store.History([{"scratch": False, "tree": n} for n in range(store.HISTORY)])
    assert full.with_added({"scratch": True}).without_scratch() == full


def test_a_host_that_requires_a_gpu_receipt_refuses_a_try(toy, local):
    configure(toy, "box", exec=["env"], python=local.root, require_gpu_receipt=True)
    assert "requires a GPU receipt" in toy("try", "box", status=3).stderr
    assert mood(local) == "stock"


def test_try_restarts_the_unit_and_follows_its_journal_without_secrets(toy, box):
    box.start("--api-key hunter22")
    box.configure(toy)
    edit(toy, "import sys\nMOOD = 'tried'\nprint('tried with', sys.argv[-1], flush=True)\n")
    with start_patchkit(toy, "try", "ct", "--follow") as following:
        try:
            assert any(line == "tried with ***\n" for line in following.stdout)
            assert box.machine.get() == "tried"
        finally:
            os.killpg(following.pid, signal.SIGTERM)
    wait_until(lambda: "journalctl" not in box.machine.run("sh", "-c", "cat /proc/*/comm"))
    log = toy("logs", "ct").stdout
    assert log.count("api_key=***") == 2
    assert "hunter22" not in log


@pytest.mark.ssh
def test_logs_follows_a_file_and_leaves_no_process_when_the_connection_ends(toy, host, venv):
    (log := host.home / "server.log").write_text("one\ntwo HF_TOKEN=hf_abc\n")
    configure(toy, "ct200", python=venv.root, log=log)
    with start_patchkit(toy, "logs", "ct200", "-f", "-n", "1") as following:
        try:
            assert following.stdout.readline() == "two HF_TOKEN=***\n"
            with log.open("ab") as stream:
                stream.write(b"\x1b[2Jthree \xff\n")
            assert following.stdout.readline() == "[2Jthree \ufffd\n"
        finally:
            os.killpg(following.pid, signal.SIGKILL)
    wait_until(lambda: str(log) not in host.run("cat /proc/[0-9]*/cmdline", check=False))


def test_the_live_test_passes_a_push_warns_or_rolls_it_back(toy, box):
    def push(answer, status=0):
        use_series(toy, engine(answer))
        return toy("push", "ct", "--skip-launch", status=status)

    (test := toy.root / "patches/toy/smoke/live.py").parent.mkdir()
    test.write_text(LIVE_TEST)
    box.start("--api-key hunter22")
    box.configure(toy)
    assert "live test of toy passed: it is right" in push("right").stdout
    assert "passed: the running service" in toy("verify", "--live", "--on", "ct").stdout
    assert "earning a right living" in toy("status", "ct").stdout

    assert "live test of toy failed: it is wrong" in push("wrong", status=1).stderr
    assert box.machine.get() == "right"

    assert "undecided: it is vague" in push("vague").stderr
    assert box.machine.get() == "vague"
    undecided = toy("verify", "--live", "--on", "ct", status=5)
    assert "passed" not in undecided.stdout
    assert "undecided" in undecided.stderr

    use_series(toy, engine("right"))
    toy("push", "ct", "--skip-launch")
    use_series(toy, engine("wrong"))
    toy("push", "ct", "--skip-launch", "--no-restart")
    old_code = json.loads(toy("verify", "--live", "--on", "ct", "--json", status=5).stdout)
    assert (old_code["status"], old_code["passed"]) == ("undecided", False)

    test.write_text("import sys\n\ndef check(server):\n    sys.exit(0)\n")
    assert "failed: SystemExit" in push("exit", status=1).stderr
    assert mood(box.venv) == "wrong"

    test.write_text("def check(server):\n    raise KeyError(server.flag('--api-key'))\n")
    assert "failed: KeyError: '***'" in toy("verify", "--live", "--on", "ct", status=1).stdout
