"""A job on a host: what its staged tree holds, and that nothing outlives it."""

import os

import pytest

from patchkit.errors import CheckFailed, Refused, Unreachable
from patchkit.remote.jobs.devices import DeviceNeeds
from patchkit.remote.jobs.serve import ServeRequest, run_server
from patchkit.snapshot import Snapshot
from patchkit.targets.config import find_host
from patchkit.workflows.jobs import OnHost, run_job
from tests.support import small
from tests.support.deploying import configure, contents
from tests.support.fake_sglang import build_wheel
from tests.support.ssh import make_venv, wait_until
from tests.support.toy_server import fake_torch

pytestmark = [pytest.mark.ssh, pytest.mark.slow]

# Leaves a child in a session of its own, as a server launcher does. The agent is the parent of
# the job's supervisor.
LINGER = """\
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
agent = open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1]
launch.note.__self__.emit(f"{os.getcwd()} {child.pid} {agent}")
time.sleep(600)
"""


def run(toy, venv, code, on_line=print, timeout=120, version="1.0"):
    """Run `code` as a series' `prepare`."""
    small.write(venv.site, {"torch.py": fake_torch(False)})
    smoke = f"import glob, os, subprocess, sys, time\ndef prepare(launch):\n    exec({code!r})\n"
    folder = small.write(toy.root / "smoke", {"smoke.py": smoke})
    head = Snapshot.open(toy.workspace).head()
    place = OnHost(find_host(toy.workspace, "ct200"), DeviceNeeds(), head, version)
    request = ServeRequest(None, None, [], None)
    run_job(
        place, run_server, request, folders={"smoke": folder}, on_event=on_line, timeout=timeout
    )


def is_gone(host, line):
    folder, child, _ = line.split()
    return not os.path.exists(folder) and not host.run(f"cat /proc/{child}/cmdline", check=False)


def test_a_job_runs_on_the_staged_tree_and_the_installed_one_stays(toy, host, tmp_path):
    venv = make_venv(host.home / "venv", build_wheel(tmp_path / "cp312", abi="312"))
    configure(toy, "ct200", timeout=5)
    before = contents(venv.package, skip=())
    code = """\
sys.path.insert(0, "tree")
from sglang.srt import engine
open("tree/sglang/srt/long.py", "w").write("scribble")
time.sleep(6)  # Longer than the host may be silent.
print(engine.MOOD, *glob.glob("tree/sglang/srt/*.so"), os.path.exists("tree/sglang/srt/old.py"))
sys.stdout.flush()
os._exit(0)
"""
    with pytest.raises(CheckFailed, match=r"toyed tree/sglang/srt/_core.cpython-312.so False"):
        run(toy, venv, code)
    assert contents(venv.package, skip=()) == before
    with pytest.raises(Refused, match=r"snapshot is of 2\.0"):
        run(toy, venv, code, version="2.0")


def test_a_time_out_stops_every_process(toy, host, venv):
    lines = []
    with pytest.raises(CheckFailed, match="no answer in 5 s"):
        run(toy, venv, LINGER, lines.append, timeout=5)
    assert is_gone(host, lines[0])


@pytest.mark.parametrize("killed", ["connection", "agent"])
def test_nothing_is_left_when_the_connection_or_the_agent_dies(toy, host, venv, killed):
    lines = []

    def pull_the_plug(line):
        lines.append(line)
        if killed == "connection":
            raise KeyboardInterrupt
        host.run(f"kill -9 {line.split()[2]}")

    with pytest.raises((KeyboardInterrupt, Unreachable)):
        run(toy, venv, LINGER, pull_the_plug)
    wait_until(lambda: is_gone(host, lines[0]))
