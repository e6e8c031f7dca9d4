"""Hosts for tests: real virtual environments, each behind a real sshd on loopback.

with Network(tmp_path / "network") as network:
    monkeypatch.setenv("PATCHKIT_SSH", network.ssh_command)
    host = network.add("ct129")
    venv = make_venv(host.home / "venv", wheel)
"""

import contextlib
import functools
import getpass
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from uv import find_uv_bin

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin")
# With the death signal, a host does not outlive a test run that is killed.
_NAMESPACES = [
    "setpriv",
    "--pdeathsig",
    "KILL",
    "unshare",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


@dataclass(frozen=True)
class Venv:
    root: Path

    @property
    def python(self):
        return self.root / "bin" / "python"

    @property
    def site(self):
        return next(self.root.glob("lib/python3*/site-packages"))

    @property
    def package(self):
        return self.site / "sglang"

    def pip(self, *arguments):
        """Run this machine's pip on the environment, which has none of its own."""
        pip = [sys.executable, "-m", "pip", "--python", self.python, "--disable-pip-version-check"]
        subprocess.run([*pip, "--quiet", *arguments], check=True)

    def uv(self, *arguments):
        """Run `uv pip`, with a cache beside the environment that its files are linked to."""
        options = ["--quiet", "--offline", "--cache-dir", self.root.parent / "uv-cache"]
        subprocess.run(
            [find_uv_bin(), "pip", *arguments, "--python", self.python, *options],
            env={**os.environ, "UV_LINK_MODE": "hardlink"},
            check=True,
        )

    def run(self, code):
        """What the environment's Python prints for `code`."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        return subprocess.check_output(
            [self.python, "-c", code], text=True, cwd="/", env=env
        ).strip()


def make_venv(root, wheel=None, *, python=sys.executable, installer="uv"):
    """An environment that holds `wheel` without its dependencies. pip also writes bytecode."""
    if installer == "uv":
        uv = [find_uv_bin(), "--quiet", "--no-cache"]
        subprocess.run([*uv, "venv", "--python", python, root], check=True)
    else:
        subprocess.run([python, "-m", "venv", "--without-pip", root], check=True)
    venv = Venv(Path(root))
    if wheel:
        getattr(venv, installer)("install", "--no-deps", wheel)
    return venv


@dataclass(frozen=True)
class SshHost:
    name: str
    home: Path
    port: int
    network: "Network"

    def run(self, script, check=True):
        """Run a shell script on the host, and return what it prints."""
        command = ["ssh", "-F", self.network.config, self.name, script]
        done = subprocess.run(command, input="", capture_output=True, errors="replace")
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def logins(self):
        """How many connections the host has accepted."""
        return (self.home.parent / "sshd.log").read_text().count("Accepted publickey")


class Network:
    """Named hosts, and an ssh configuration under which no other name leads anywhere."""

    def __init__(self, folder):
        if SSHD is None:
            pytest.skip("sshd is not installed")
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self.config = self.folder / "ssh_config"
        self.ssh_command = f"ssh -F {shlex.quote(str(self.config))}"
        self._ports = {}
        self._daemons = []
        for key in ("host_key", "user_key"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key]
            subprocess.run(keygen, check=True)
        public = (self.folder / "host_key.pub").read_text()
        (self.folder / "known_hosts").write_text(f"loopback {public}")
        self._write_config()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def add(self, name):
        """Start a host with a home of its own.

        As root it also gets its own processes and mounts: it sees no other test's servers, and
        whatever it started ends with it.
        """
        home = self.folder / name / "home"
        home.mkdir(parents=True)
        port = free_port()
        settings = home.parent / "sshd_config"
        settings.write_text(
            f"ListenAddress 127.0.0.1:{port}\n"
            f'HostKey "{self.folder}/host_key"\n'
            f'AuthorizedKeysFile "{self.folder}/user_key.pub"\n'
            f'SetEnv "HOME={home}" "PATH={home}/bin:/usr/bin:/bin"\n'
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n"
            "MaxStartups 100\nSubsystem sftp internal-sftp\n"
        )
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        log = home.parent / "sshd.log"
        command = [
            *(_NAMESPACES if has_namespaces() else []),
            SSHD,
            "-D",
            "-f",
            settings,
            "-E",
            log,
        ]
        daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        self._daemons.append(daemon)
        wait_until(
            lambda: daemon.poll() is not None or (log.exists() and b"listening" in log.read_bytes())
        )
        assert daemon.poll() is None, log.read_text()
        self._ports[name] = port
        self._write_config()
        return SshHost(name, home, port, self)

    def _write_config(self):
        hosts = "".join(
            f"Host {name}\n  Port {port}\n  ProxyCommand none\n"
            for name, port in self._ports.items()
        )
        self.config.write_text(
            f"{hosts}Host *\n  HostName 127.0.0.1\n  ProxyCommand false\n"
            f"  User {getpass.getuser()}\n  BatchMode yes\n  IdentitiesOnly yes\n"
            f'  IdentityFile "{self.folder}/user_key"\n  HostKeyAlias loopback\n'
            f'  UserKnownHostsFile "{self.folder}/known_hosts"\n  StrictHostKeyChecking yes\n'
            "  KexAlgorithms curve25519-sha256\n"  # A tenth of the default's time.
        )


@functools.cache
def has_namespaces():
    with contextlib.suppress(OSError):
        return subprocess.run([*_NAMESPACES, "true"], capture_output=True).returncode == 0
    return False


def free_port():
    """Below the range from which the kernel numbers connections, so that it stays free."""
    while True:
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", 20000 + secrets.randbelow(10000)))
            return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
