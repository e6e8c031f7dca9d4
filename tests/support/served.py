"""Hosts that are environments on this machine, each with a toy server under a restart script."""

import os
import subprocess
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.support.deploying import Service
from tests.support.ssh import make_venv


@dataclass(frozen=True)
class _Login:
    home: Path

    def run(self, script, check=True):
        env = os.environ | {"HOME": str(self.home)}
        subprocess.run(script, shell=True, env=env, check=check, capture_output=True)


class Served(Service):
    """While the file `busy` exists, each restart fails once for a cause outside the tree."""

    def __init__(self, home, wheel):
        home.mkdir(parents=True)
        self.busy = home / "busy"
        super().__init__(_Login(home), make_venv(home / "venv", wheel))

    def set_flags(self, flags, before=""):
        super().set_flags(flags, f"{before}\nrm busy 2>/dev/null && exit 1")

    def settings(self, **more):
        return super().settings(exec=["env", f"HOME={self.host.home}"], **more)

    def flags(self):
        """The arguments of the running server."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{self.port}/flags").read().decode().split("\n")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
