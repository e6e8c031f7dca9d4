"""The ways to reach a Python. A target opens a shell there, and finishes when the command does."""

import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from patchkit.errors import BadInput, Unreachable
from patchkit.targets import login
from patchkit.targets.channel import Channel

# As scp does, override what ~/.ssh/config sets up for interactive logins. A RemoteCommand would
# take the shell's place, and a forwarded port is taken while the user is logged in.
_AS_SCP = (
    *("-x", "-oRemoteCommand=none", "-oRequestTTY=no"),
    *("-oClearAllForwardings=yes", "-oPermitLocalCommand=no"),
)


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    """`shell` is all that it runs. Everything else travels on that shell's standard input, so it
    does not matter how many other shells the arguments pass through.
    """

    name: str
    timeout: int
    shell: tuple[str, ...] = ("sh",)
    folder: Path | None = None
    """Where its command is run, if not in the current folder."""

    @contextmanager
    def open(self) -> Iterator[Channel]:
        """The pipes to a shell there. Leaving the block finishes it, whatever happened."""
        try:
            channel = self._start()
        except OSError as error:
            program = self.command()[0]
            raise Unreachable(
                f"cannot reach {self.name}: {program}: {error.strerror}",
                f"install {program}, or correct the host in patchkit.toml.",
            ) from error
        with closing(channel):
            yield channel

    @abstractmethod
    def command(self) -> list[str]: ...

    @abstractmethod
    def _start(self) -> Channel: ...

    def _spawn(self, command: list[str], *, own_session: bool = False) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command,
            cwd=self.folder,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            bufsize=0,
            start_new_session=own_session,
        )


@dataclass(frozen=True, kw_only=True)
class Local(Target):
    """This machine. Its agent outlives Ctrl-C, as a host's does, so that it can clean up."""

    def command(self) -> list[str]:
        return list(self.shell)

    def _start(self) -> Channel:
        process = self._spawn(self.command(), own_session=True)
        hint = "check that its Python starts."
        return Channel(process, self.name, self.timeout, hint, is_agent=True)


@dataclass(frozen=True, kw_only=True)
class Exec(Target):
    """Behind a command that runs its arguments, such as `docker exec -i NAME`."""

    words: tuple[str, ...] = field(repr=False)

    def command(self) -> list[str]:
        return [*self.words, *self.shell]

    def _start(self) -> Channel:
        hint = "check its `exec` command, which must pass on standard input (docker exec -i)."
        return Channel(self._spawn(self.command()), self.name, self.timeout, hint)


@dataclass(frozen=True, kw_only=True)
class Ssh(Target):
    """Behind ssh. `arguments` end with the destination, or with a command that is run there."""

    program: tuple[str, ...]
    arguments: tuple[str, ...] = field(repr=False)
    hint: str

    def command(self, *first: str) -> list[str]:
        """The options in `first` take priority."""
        return [*self.program, *first, *_AS_SCP, *self.arguments, *self.shell]

    def settings(self) -> dict[str, str]:
        """What `ssh -G` prints. Empty if a replacement for ssh does not know that option."""
        try:
            output = subprocess.check_output(
                self.command("-G"),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=5,
                start_new_session=True,
            )
        except (OSError, subprocess.SubprocessError):
            return {}
        lines = output.decode(errors="replace").splitlines()
        return dict(line.split(" ", 1) for line in lines if " " in line)

    def _start(self) -> Channel:
        options = login.options(self.settings(), self.timeout) if login.can_ask() else None
        if options is None:
            return Channel(self._spawn(self.command()), self.name, self.timeout, self.hint)
        process = login.in_turn(lambda: self._spawn(self.command(*options)))
        return Channel(process, self.name, self.timeout, self.hint, patience=login.PATIENCE)


def ssh_program(executable: str) -> tuple[str, ...]:
    """`executable`, unless PATCHKIT_SSH replaces it."""
    if not (replacement := os.environ.get("PATCHKIT_SSH")):
        return (executable,)
    # A plain command takes the shell's place, so that a time-out can end it.
    prefix = "" if re.search(r"[;&|(\n]", replacement) else "exec env "
    return ("sh", "-c", f'{prefix}{replacement} "$@"', "ssh")


def check_destination(destination: str) -> str:
    """Refuse all but plain ssh destinations, since ssh passes one to ProxyCommand's shell."""
    if ":" in destination.removeprefix("ssh://").rpartition("@")[0]:
        raise BadInput("an ssh destination cannot hold a password", "use a key.")
    if not re.fullmatch(r"[\w\[][\w.@:%+/\[\]-]*", destination) or "@-" in destination:
        raise BadInput(
            f"{destination!r} is not a host name",
            "a HOST is a name in patchkit.toml, [USER@]NAME[:/path/to/venv], or the path of a "
            "local virtual environment. It cannot start with `-`.",
        )
    return destination
