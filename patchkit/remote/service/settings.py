"""A host's service as patchkit.toml describes it, and the command and processes that it has."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from patchkit.errors import BadInput
from patchkit.remote.service import servers, systemd
from patchkit.remote.service.flag_files import VARIABLE, FlagFile, start_lines
from patchkit.remote.service.servers import ServerProcess
from patchkit.remote.sglang.launch_command.command import Command, flag_groups
from patchkit.remote.sglang.launch_command.shell import ScriptReader, is_uncertain
from patchkit.remote.site.install import Install


class ServiceStart(NamedTuple):
    """What the text of a unit or a `restart` command says will run.

    `commands` is empty where the text does not show SGLang's command. `scripts` are the shell
    scripts on the way to it; without any, systemd starts the server directly.
    """

    commands: list[Command]
    scripts: list[str]

    @property
    def is_complete(self) -> bool:
        """Whether it shows every flag."""
        words = (word for command in self.commands for word in command.flags)
        return bool(self.commands) and not (self.scripts and any(map(is_uncertain, words)))


class Service(NamedTuple):
    """A systemd `unit` or a `restart` command. docs/service.md explains the fields.

    With neither, it stands for whichever servers run from the environment.
    """

    unit: str | None = None
    restart: tuple[str, ...] = ()
    health: str | None = None
    timeout: int = 900
    log: str | None = None
    flags: tuple[str, ...] = ()
    live_check: bool = False
    stay_up: int = 5

    @property
    def name(self) -> str:
        return self.unit or "the service"

    @property
    def key(self) -> str:
        """Tells it from other services of the same environment, in the host's history."""
        if self.unit and not self.unit.endswith(".target"):
            return self.unit if self.unit.endswith(".service") else f"{self.unit}.service"
        return f"port-{self.health_port}" if self.health_port else "restart"

    @property
    def health_port(self) -> str | None:
        found = re.search(r":(\d+)$", urlsplit(self.health or "").netloc)
        return found[1] if found else None

    def flag_file(self, install: Install) -> FlagFile:
        return FlagFile.of(install, self.key)

    def servers(self, install: Install) -> list[ServerProcess]:
        """Its running processes."""
        running = servers.running()
        on_port = [server for server in running if server.command.port == self.health_port]
        if not self.key.endswith(".service"):
            return on_port or [
                server
                for server in running
                if servers.uses_our_python(server.command)
                or servers.imports(server.command, install)
            ]
        unit = systemd.show(self.key)
        own = [server for server in running if server.is_in(unit.name, unit.main_pid)]
        return own or on_port or servers.python_program(unit.main_pid)

    def health_of(self, processes: Sequence[ServerProcess]) -> str | None:
        """The health address, unless `flags` move the server there and these run without them."""
        for server in processes:
            now, then = server.command, server.command.edited(self.flags)
            if (now.host, now.port) != (then.host, then.port):
                return None
        return self.health

    def command(self, install: Install) -> Command | None:
        """The flags, environment and working directory that it has, deployed flags included."""
        if running := self.servers(install):
            return running[0].command
        startup = self.startup(self.flag_file(install).flags())
        return startup.commands[-1] if startup.is_complete else None

    def commands_with(self, install: Install, flags: Sequence[str]) -> list[Command]:
        """What it would run with `flags` deployed. The process fills in what the text hides."""
        startup = self.startup(flags)
        commands = list(startup.commands)
        if not startup.is_complete:
            deployed = self.flag_file(install).flags()
            for server in self.servers(install):
                given = flag_groups([*deployed, *server.command.env.get(VARIABLE, "").split()])
                own = (group for group in flag_groups(server.command.flags) if group not in given)
                commands.append(server.command._replace(flags=tuple(w for g in own for w in g)))
        return [c if c.has(flags) else c._replace(flags=(*c.flags, *flags)) for c in commands]

    def startup(self, flags: Sequence[str]) -> ServiceStart:
        """What a restart would run, with `flags` deployed."""
        if not self.unit and not self.restart:
            return ServiceStart([], [])
        if not self.unit and not shutil.which(self.restart[0]):
            raise BadInput(f"it has no program {self.restart[0]}", "correct `restart`.")
        unit = systemd.show(self.unit) if self.unit else None
        variable = {VARIABLE: " ".join(flags)}
        with suppress(BadInput):  # A file that cannot be read or parsed leaves only the process.
            if unit:
                own = unit.own_settings()
                own = own.starting(start_lines(own, flags) or own.settings["ExecStart"])
                env = {**own.environment(), **variable}
                folder, lines = own.folder(), own.arguments(env)
            else:
                env, folder, lines = {**os.environ, **variable}, os.getcwd(), [list(self.restart)]
            reader = ScriptReader(env, folder, open_files=True)
            found = [command.with_config() for line in lines for command in reader.commands(line)]
            return ServiceStart(found, reader.texts)
        return ServiceStart([], [])


def flags_problem(flags: Sequence[str]) -> str | None:
    """What is wrong with a host's `flags`, as the end of a sentence."""
    if flags and not flags[0].startswith("--"):
        return "must start with a flag such as --speculative-algorithm"
    if joined := [flag.split()[0] for flag in flags if re.match(r"--[\w-]+\s", flag)]:
        return f"has {joined[0]} and its value in one item"
    if any(re.search(r"[\0\n\r]", flag) for flag in flags):
        return "has a line break or a null character"
    return None
