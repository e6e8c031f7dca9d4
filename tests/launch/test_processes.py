import os
import signal
import subprocess
import sys

from patchkit.remote import processes
from tests.support.ssh import wait_until
from tests.support.toy_server import is_running

# The child has a session of its own, and has lost its parent.
DAEMON = "setsid sleep 600 >/dev/null 2>&1 & echo $!"


def test_a_daemon_ends_with_the_command_that_started_it():
    done = processes.run(["sh", "-c", f"{DAEMON}; exit 3"], timeout=60)
    assert done.returncode == 3
    assert not is_running(int(done.stdout))


def test_a_command_may_clean_up_within_its_grace(tmp_path):
    script = "trap 'touch cleaned; exit' TERM; echo $$; while :; do sleep 0.01; done"
    with processes.supervised(
        ["sh", "-c", script], grace=60, cwd=tmp_path, stdout=subprocess.PIPE
    ) as process:
        assert int(process.stdout.readline()) == process.command_pid
    assert (tmp_path / "cleaned").exists()


def test_everything_ends_when_the_caller_is_killed():
    code = (
        "from patchkit.remote.processes import supervised\n"
        f"with supervised(['sh', '-c', '{DAEMON}; sleep 600']) as process: process.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        daemon = int(caller.stdout.readline())
        os.kill(caller.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(daemon))


def test_a_missing_program_is_named():
    done = processes.run(["no-such-program"], timeout=60)
    assert (done.returncode, done.stderr) == (127, "no-such-program: No such file or directory\n")
