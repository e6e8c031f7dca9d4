"""A group of three hosts, beside a plain model of what each of them should have."""

import json
import os
import stat
from dataclasses import dataclass, field
from itertools import pairwise

from tests.support import small
from tests.support.deploying import record_mistakes
from tests.support.served import Served
from tests.support.ssh import make_venv

SECRET = "marker-Zq81LmXw04Tt"
NAMES = ("a", "b", "c")
SERVED = "b"  # Only this one has a service, so a push that fails there leaves a ahead of c.


@dataclass(frozen=True)
class Deployed:
    """`owners` says who first deployed each piece of work: the text of a diff, or a flag."""

    files: dict
    flag: str | None = None
    push: int = 0
    by: int | None = None
    scratch: bool = False
    owners: dict = field(default_factory=dict)

    @property
    def effect(self):
        return self.files, self.flag


class Fleet:
    def __init__(self, folder, wheel):
        self.served = Served(folder / SERVED, wheel)
        self.served.set_flags(f"--api-key {SECRET}")
        self.served.script.chmod(0o700)
        self.venvs = {n: make_venv(folder / n / "venv", wheel) for n in NAMES if n != SERVED}
        self.venvs[SERVED] = self.served.venv
        self.histories = {name: [Deployed(self.files(name))] for name in NAMES}
        self.pushes, self.has_failed = 0, False

    def settings(self, flag):
        """patchkit.toml. The secret is in a variable and in the `restart` command."""
        hosts = {name: {"exec": ["env"], "python": self.venvs[name].root} for name in NAMES}
        hosts[SERVED] = self.served.settings(
            restart=[self.served.script, "--token", SECRET],
            flags=["--served-model-name", flag] if flag else [],
        )
        lines = [f"[groups]\nall = {json.dumps(NAMES)}"]
        for name, keys in hosts.items():
            lines += [f"[hosts.{name}]", f'env = {{ HF_TOKEN = "{SECRET}" }}']
            lines += [f"{key} = {json.dumps(value, default=str)}" for key, value in keys.items()]
        return "\n".join([*lines, ""])

    def files(self, name):
        """Without what carries the flags, which the running server is asked for."""
        found = {path: file.data for path, file in small.read(self.venvs[name].package).items()}
        if found.pop("_patchkit_flags.py", None):
            found["__init__.py"] = b""
        return found

    def top(self, name):
        return self.histories[name][-1]

    def lasting(self, name):
        return [entry for entry in self.histories[name] if not entry.scratch]

    def took(self, name, files, flag, by, scratch, work):
        """The host has taken a push or a try."""
        flag = flag if name == SERVED else None
        known = self.top(name).owners | self.lasting(name)[-1].owners
        owners = {piece: known.get(piece, by) for piece in (*work, *filter(None, [flag]))}
        new = Deployed(files, flag, self.pushes, by, scratch, owners)
        if not (scratch and new.effect == self.top(name).effect):
            history = self.histories[name] = self.lasting(name)
            history += [new] * (new.effect != history[-1].effect)

    def others_work(self, name, who):
        """What the others have deployed there, which `who` must have held to take it off."""
        entries = [self.lasting(name)[-1], *[self.top(name)] * (self.top(name).by != who)]
        return {piece for entry in entries for piece, by in entry.owners.items() if by != who}

    def check(self):
        for name, venv in self.venvs.items():
            assert self.files(name) == self.top(name).files, name
            assert record_mistakes(venv.site) == []
        flags = self.served.flags()
        flag = dict(pairwise(flags)).get("--served-model-name")
        assert flag == self.top(SERVED).flag
        assert f'"{self.served.answer()}"'.encode() in self.top(SERVED).files["srt/engine.py"]


def leaks(top):
    """The files with the secret that other users can read, if they can reach `top`."""
    for folder, folders, names in os.walk(top):
        folders[:] = [n for n in folders if os.stat(f"{folder}/{n}").st_mode & stat.S_IXOTH]
        for path in (os.path.join(folder, name) for name in names if name != "patchkit.toml"):
            if os.lstat(path).st_mode & stat.S_IROTH and not os.path.islink(path):
                with open(path, "rb") as stream:
                    if SECRET.encode() in stream.read():
                        yield path
