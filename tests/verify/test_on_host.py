"""`verify --launch --on HOST` over a real sshd, on a toy server."""

import contextlib
import os
import signal
import socket

import pytest

from tests.support import toy_server
from tests.support.deploying import contents, find_python, start_patchkit
from tests.support.ssh import Network, make_venv, wait_until
from tests.support.toy_server import SMOKE, edited, toy_series

pytestmark = [pytest.mark.slow, pytest.mark.ssh]


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The venv of ct200, with the stock toy server."""
    venv = make_venv(tmp_path / "venv", python=find_python("3.10"), installer="pip")
    toy_server.install_in(venv)
    with Network(tmp_path / "network") as network:
        network.add("ct200")
        monkeypatch.setenv("PATCHKIT_SSH", network.ssh_command)
        yield venv


def test_a_staged_copy_is_launched_and_the_installed_package_stays_as_it_was(toy, launch, host):
    smoke = SMOKE.replace("42", "43").replace('"the answer is right"', "str(launch.runtime.tree)")
    toy_series(toy, edited("srt/engine.py", "42", "43"), {"smoke/smoke.py": smoke})
    before = contents(host.package, skip=())
    report = launch("--on", f"ct200:{host.root}", python=None)
    assert report["receipt"]["host"] == f"ct200:{host.root}"
    assert report["receipt"]["smoked"] == ["toy"]
    assert contents(host.package, skip=()) == before
    assert not os.path.exists(report["smoke"]["detail"])


def test_a_dropped_connection_stops_the_server_and_removes_the_copy(toy, host, tmp_path):
    told = tmp_path / "told"
    tell = f"open({str(told)!r}, 'w').write(f'{{server.port}} {{launch.runtime.tree}}')"
    smoke = SMOKE.replace('return "the answer is right"', f"{tell}; __import__('time').sleep(600)")
    toy_series(toy, own={"smoke/smoke.py": smoke})
    with start_patchkit(toy, "verify", "--launch", "--on", f"ct200:{host.root}") as process:
        wait_until(lambda: told.exists() and told.read_text())
        os.killpg(process.pid, signal.SIGKILL)
    port, tree = told.read_text().split(maxsplit=1)
    wait_until(lambda: not os.path.exists(tree) and not is_listening(int(port)))


@pytest.mark.parametrize(
    ("option", "cause"), [("--gpu=1", "sees no GPU"), ("--model=~/absent", "no config.json")]
)
def test_what_the_host_lacks_is_bad_input_and_no_fault_of_the_tree(toy, host, option, cause):
    refused = toy("verify", "--launch", "--on", f"ct200:{host.root}", option, status=2)
    assert cause in refused.stderr


def is_listening(port):
    with contextlib.closing(socket.socket()) as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
