import os

import pytest

from patchkit.errors import CheckFailed, Refused, Unreachable
from patchkit.hosts.config import find_host
from patchkit.hosts.staging import run_staged
from patchkit.snapshot import Snapshot
from tests.support.deploying import configure, contents
from tests.support.fake_sglang import build_wheel
from tests.support.ssh import make_venv, wait_until

pytestmark = [pytest.mark.ssh, pytest.mark.slow]

# Leaves a child in a session of its own, as a server launcher does.
LINGER = b"""\
import os, subprocess, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(os.getcwd(), child.pid, open(f"/proc/{os.getppid()}/stat").read().split()[3], flush=True)
time.sleep(600)
"""


def run(toy, script, on_line, timeout=120, **options):
    files = {"job/main.py": script}
    options.setdefault("tree", None)
    return run_staged(
        find_host(toy.workspace, "ct200"),
        files=files,
        argv=["job/main.py"],
        on_line=on_line,
        timeout=timeout,
        **options,
    )


def is_gone(host, line):
    folder, child, _ = line.split()
    return not os.path.exists(folder) and not host.run(f"cat /proc/{child}/cmdline", check=False)


def test_a_program_runs_on_the_staged_tree_and_the_installed_one_stays(toy, host, tmp_path):
    venv = make_venv(host.home / "venv", build_wheel(tmp_path / "cp312", abi="312"))
    configure(toy, "ct200", timeout=3)
    before = contents(venv.site, skip=())
    script = b"""\
import glob, os, sys, time
sys.path.insert(0, "tree")
from sglang.srt import engine
open("tree/sglang/srt/long.py", "w").write("scribble")
time.sleep(4)  # Longer than the host may be silent.
has_old = os.path.exists("tree/sglang/srt/old.py")
print(engine.MOOD, *glob.glob("tree/sglang/srt/*.so"), has_old, flush=True)
sys.exit(os.getcwd())
"""
    lines = []
    head = Snapshot.open(toy.workspace).head()
    assert run(toy, script, lines.append, tree=head) == 1
    assert lines[0] == "toyed tree/sglang/srt/_core.cpython-312.so False"
    assert not os.path.exists(lines[1])
    assert contents(venv.site, skip=()) == before
    with pytest.raises(Refused, match=r"snapshot is of 2\.0"):
        run(toy, script, lines.append, tree=head, version="2.0")


def test_a_time_out_stops_every_process(toy, host, venv):
    lines = []
    with pytest.raises(CheckFailed, match="within 3 seconds"):
        run(toy, LINGER, lines.append, timeout=3)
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
        run(toy, LINGER, pull_the_plug)
    wait_until(lambda: is_gone(host, lines[0]))
