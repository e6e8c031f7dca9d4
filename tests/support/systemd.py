"""A host with a real systemd and journal, in namespaces of its own. It needs root.

with Machine(tmp_path / "machine") as machine:
    machine.start_unit("ExecStart=...")
    configure(patchkit, "ct", exec=machine.enter, service="sglang")
"""

import os
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.ssh import wait_until

_BARE = "[Unit]\nDefaultDependencies=no\n"
_UNITS = {
    **{f"{name}.target": _BARE for name in ("basic", "shutdown", "sysinit")},
    "idle.target": f"{_BARE}Wants=systemd-journald.service\n",
    "systemd-journald.socket": f"{_BARE}[Socket]\nListenStream=/run/systemd/journal/stdout\n"
    "ListenDatagram=/run/systemd/journal/socket\nPassCredentials=yes\n",
    "systemd-journald.service": f"{_BARE}Requires=systemd-journald.socket\n"
    "After=systemd-journald.socket\n[Service]\nType=notify\nStandardOutput=null\n"
    "ExecStart=/usr/lib/systemd/systemd-journald\n",
}
_GET = r"""exec 3<>"/dev/tcp/$0/$1" && printf 'GET %s HTTP/1.0\r\n\r\n' "$2" >&3 && cat <&3"""


class Machine:
    """Everything on it can write only under `folder`. Its ports are its own."""

    def __init__(self, folder):
        if os.geteuid() != 0 or not os.path.exists("/usr/lib/systemd/systemd"):
            pytest.skip("a real systemd needs root, and systemd installed")
        self.folder, self.units = Path(folder), Path(folder, "units")
        self.units.mkdir(parents=True)
        for name, text in _UNITS.items():
            (self.units / name).write_text(text)
        (self.folder / "machine-id").write_text(f"{secrets.token_hex(16)}\n")

    def __enter__(self):
        mounts = subprocess.check_output(["findmnt", "-nt", "cgroup2", "-o", "TARGET"], text=True)
        own = Path("/proc/self/cgroup").read_text().split("0::")[1].strip()
        self._group = Path(mounts.split()[0] + own, f"patchkit-test-{secrets.token_hex(4)}")
        self._group.mkdir()
        script = 'echo $$ > "$0/cgroup.procs"; exec setpriv --pdeathsig KILL sh "$1" "$2"'
        boot = Path(__file__).with_name("boot-systemd")
        self._boot = subprocess.Popen(["sh", "-c", script, self._group, boot, self.folder])
        try:
            wait_until(self._is_up)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._boot.kill()
        self._boot.wait()
        wait_until(self._remove_group)

    def _is_up(self):
        assert self._boot.poll() is None, "systemd did not boot"
        init = Path(f"/proc/{self._boot.pid}/task/{self._boot.pid}/children").read_text().strip()
        self.enter = ["nsenter", "-t", init, "-U", "-m", "-p", "-n", "-u", "-i", "env", "-i"]
        self.enter += [f"HOME={self.folder}", f"TMPDIR={self.folder}", "PATH=/usr/bin:/bin"]
        with suppress(OSError):
            # Not before systemd has taken the place of the script, and /run is the machine's own.
            if init and Path(f"/proc/{init}/comm").read_text() == "systemd\n":
                return self.run("systemctl", "is-active", "systemd-journald") == "active\n"
        return False

    def _remove_group(self):
        with suppress(OSError):
            for folder, _, _ in os.walk(self._group, topdown=False):
                os.rmdir(folder)
        return not self._group.exists()

    def run(self, *words):
        """What a command on the machine prints."""
        command = [*self.enter, *map(str, words)]
        return subprocess.run(command, input="", capture_output=True, errors="replace").stdout

    def write_unit(self, lines, name="sglang"):
        (self.units / f"{name}.service").write_text(f"[Service]\n{lines}\n")
        self.run("systemctl", "daemon-reload")

    def start_unit(self, lines, name="sglang", port=30000, address="127.0.0.1"):
        self.write_unit(lines, name)
        self.run("systemctl", "restart", name)
        wait_until(lambda: self.get(port, address=address))

    def get(self, port=30000, path="/health", address="127.0.0.1"):
        """The body of the reply, which is empty if there is none."""
        return self.run("bash", "-c", _GET, address, port, path).partition("\n\n")[2]

    def main_pid(self, name="sglang"):
        return int(self.run("systemctl", "show", "--value", "--property=MainPID", name))

    def flags(self, port=30000):
        """The arguments of the toy server on `port`."""
        return self.get(port, "/flags").split("\n")
