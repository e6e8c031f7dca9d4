"""Logging in as ssh users have it set up, against a real sshd."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time

import pytest

from patchkit.errors import Unreachable
from patchkit.targets.connection import connect
from patchkit.targets.host import Host
from tests.support.ssh import free_port, make_venv

pytestmark = [pytest.mark.ssh, pytest.mark.slow]
PASSPHRASE = "open-sesame"
CONNECT_ALL = """\
import sys
from patchkit.targets.connection import connect
from patchkit.targets.host import Host
from patchkit.targets.parallel import each

def work(name):
    with connect(Host(name, name, python=sys.executable, timeout=int(sys.argv[1]))):
        return "reached " + name

print(*each(sys.argv[2:], work))
"""


def configure_ssh(network, text):
    network.config.write_text(text + network.config.read_text())


@pytest.fixture
def locked_key(network):
    """Call it once the hosts are there."""

    def lock():
        keygen = ["ssh-keygen", "-qp", "-a1", "-N", PASSPHRASE, "-f", network.folder / "user_key"]
        subprocess.run(keygen, check=True, capture_output=True)
        configure_ssh(network, "BatchMode no\nIdentityAgent none\n")

    return lock


class Terminal:
    """Connects to hosts in a process that has a terminal of its own."""

    def __init__(self, timeout, *names):
        self.master, slave = pty.openpty()
        command = ["setsid", "--ctty", sys.executable, "-c", CONNECT_ALL, str(timeout), *names]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SSH_ASKPASS")}
        self.process = subprocess.Popen(
            command,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=environment,
            # A test run in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(slave)
        self.screen = ""

    def read(self, seconds, until=lambda screen: False):
        deadline = time.monotonic() + seconds
        while not until(self.screen) and (left := deadline - time.monotonic()) > 0:
            if select.select([self.master], [], [], left)[0]:
                try:
                    self.screen += os.read(self.master, 4096).decode()
                except OSError:
                    break
        return self.screen

    def prompts(self, count):
        return self.read(60, lambda screen: screen.count("Enter pass") >= count).count("Enter pass")

    def finish(self):
        self.read(60)
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        return self.screen


@pytest.mark.parametrize("through_exec", [False, True])
def test_a_remote_command_and_forwardings_are_overridden(network, host, venv, through_exec):
    marker = network.folder / "ran"
    configure_ssh(
        network,
        "RemoteCommand tmux attach\nRequestTTY force\nExitOnForwardFailure yes\n"
        f"LocalForward 127.0.0.1:{host.port} 127.0.0.1:{host.port}\n"
        f"PermitLocalCommand yes\nLocalCommand touch {marker}\n",
    )
    command = ("ssh", "-F", str(network.config), "ct200")
    with connect(Host("a", exec=command) if through_exec else Host("a", "ct200")) as connection:
        assert connection.python == str(venv.python)
    assert not marker.exists()


def test_hosts_ask_in_turn_without_echo_and_the_wait_is_not_timed(network, host, locked_key):
    network.add("ct129")
    locked_key()
    terminal = Terminal(4, "ct200", "ct129")
    for count, pause in ((1, 5), (2, 0)):
        assert terminal.prompts(count) == count
        assert terminal.read(pause).count("Enter pass") == count
        assert not termios.tcgetattr(terminal.master)[3] & termios.ECHO
        os.write(terminal.master, f"{PASSPHRASE}\n".encode())
    screen = terminal.finish()
    assert "reached ct200 reached ct129" in screen and PASSPHRASE not in screen


def test_a_jump_hosts_passphrase_is_not_timed_either(network, host, locked_key):
    network.add("ct129")
    locked_key()
    configure_ssh(network, "Host ct200\n  ProxyJump ct129\nHost *\n")
    terminal = Terminal(4, "ct200")
    for count, pause in ((1, 5), (2, 0)):
        assert terminal.prompts(count) == count
        terminal.read(pause)
        os.write(terminal.master, f"{PASSPHRASE}\n".encode())
    assert "reached ct200" in terminal.finish()


def test_after_ctrl_c_no_other_host_asks(network, host, locked_key):
    network.add("ct129")
    locked_key()
    terminal = Terminal(30, "ct200", "ct129")
    terminal.prompts(1)
    os.write(terminal.master, b"\x03")
    assert terminal.finish().count("Enter passphrase") == 1


def test_a_host_that_hangs_after_the_login_or_is_down_still_fails(
    network, host, tiny_wheel, monkeypatch
):
    monkeypatch.setenv("SSH_ASKPASS", "false")
    configure_ssh(
        network, f"BatchMode no\nHost down\n  Port {free_port()}\n  ProxyCommand none\nHost *\n"
    )
    with pytest.raises(Unreachable, match="refused"), connect(Host("down", "down")):
        pass
    make_venv(host.home / "venv", tiny_wheel)
    (host.home / ".bashrc").write_text("cat >/dev/null\n")
    with pytest.raises(Unreachable, match="silent for 3 s"), connect(Host("a", "ct200", timeout=3)):
        pass
