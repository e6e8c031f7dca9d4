"""A host: how to reach it, which Python it runs SGLang with, and how its service restarts."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from patchkit.errors import BadInput
from patchkit.tomlfile import Table

if TYPE_CHECKING:
    from patchkit.remote.service.settings import Service

DEFAULT_TIMEOUT = 30
DEFAULT_HEALTH_TIMEOUT = 15 * 60  # Large models load slowly.
DEFAULT_STAY_UP = 5
_URL = r"(?a)https?://([\w.-]+|\[[\da-fA-F:]+\])(:[1-9]\d{0,3}|:[1-6]\d{4})?([/?][!-~]*)?"
# As scp does, override what ~/.ssh/config sets up for interactive logins. A RemoteCommand would
# take the shell's place, and a forwarded port is taken while the user is logged in.
_AS_SCP = (
    *("-x", "-oRemoteCommand=none", "-oRequestTTY=no"),
    *("-oClearAllForwardings=yes", "-oPermitLocalCommand=no"),
)
KEYS = (
    *("ssh", "ssh_options", "exec", "sudo", "python", "timeout", "require_gpu_receipt", "env"),
    "sudo_user",
    *("service", "restart", "health", "health_timeout", "log"),
    *("flags", "live_check", "stay_up", "protect"),
)


@dataclass(frozen=True)
class Host:
    """A host's settings. With neither `ssh` nor `exec`, it is an environment on this machine."""

    name: str
    ssh: str | None = None
    # These may hold tokens, so they are never printed.
    ssh_options: tuple[str, ...] = field(default=(), repr=False)
    exec: tuple[str, ...] = field(default=(), repr=False)
    restart: tuple[str, ...] = field(default=(), repr=False)
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    start_in: Path | None = None
    """The folder that the transport is run in, if not the current one."""
    sudo: bool = False
    sudo_user: str | None = None
    python: str | None = None
    timeout: int = DEFAULT_TIMEOUT
    require_gpu_receipt: bool = False
    service: str | None = None
    health: str | None = None
    health_timeout: int = DEFAULT_HEALTH_TIMEOUT
    log: str | None = None
    flags: tuple[str, ...] = field(default=(), repr=False)
    live_check: bool = False
    stay_up: int = DEFAULT_STAY_UP
    protect: bool = False

    @property
    def is_local(self) -> bool:
        return not self.ssh and not self.exec

    @property
    def uses_ssh(self) -> bool:
        return bool(self.ssh) or any(os.path.basename(word) == "ssh" for word in self.exec[:1])

    def shell_command(self, *ssh_first: str) -> list[str]:
        """The command that starts `sh` on the host. ssh options in `ssh_first` take priority.

        Everything else travels on its standard input, so it does not matter how many shells a
        transport passes its arguments through.
        """
        user = ["-u", self.sudo_user] if self.sudo_user else []
        shell = ["sudo", "-n", "-H", *user, "sh"] if self.sudo else ["sh"]
        options = [*ssh_first, *_AS_SCP] if self.uses_ssh else []
        if not self.ssh:
            return [*self.exec[:1], *options, *self.exec[1:], *shell]
        # A fleet's connections lie idle while its canary restarts.
        options += [*self.ssh_options, "-oServerAliveInterval=30"]
        arguments = [*options, "-T", "--", self.ssh, *shell]
        if replacement := os.environ.get("PATCHKIT_SSH"):
            # A plain command takes the shell's place, so that a time-out can end it.
            prefix = "" if re.search(r"[;&|(\n]", replacement) else "exec env "
            return ["sh", "-c", f'{prefix}{replacement} "$@"', "ssh", *arguments]
        return ["ssh", *arguments]

    def service_settings(self) -> Service | None:
        """Its service as the agent needs it, if one is configured."""
        from patchkit.remote.service.settings import Service

        if not self.service and not self.restart:
            return None
        return Service(
            unit=self.service,
            restart=self.restart,
            health=self.health,
            timeout=self.health_timeout,
            log=self.log,
            flags=self.flags,
            live_check=self.live_check,
            stay_up=self.stay_up,
        )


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


def read_host_table(name: str, table: Table, timeout: int) -> Host:
    table.allow(*KEYS)
    for one, other in (("ssh", "exec"), ("service", "restart")):
        if one in table and other in table:
            raise table.error(other, f"cannot go with `{one}`", "keep one of them.")
    for key in ("exec", "restart"):
        if key in table and not table.strings(key):
            raise table.error(key, "is empty", "give the command and its arguments.")
    for key in ("timeout", "health_timeout"):
        if (seconds := table.optional(key, int)) is not None and seconds <= 0:
            raise table.error(key, "must be positive", "give it in seconds.")
    if user := table.optional("sudo_user", str):
        if not re.fullmatch(r"(?a)\w[\w.@-]*", user):  # It passes through the host's shell.
            raise table.error("sudo_user", "is not a user name", "use letters, digits and _.@-")
        if not table.optional("sudo", bool):
            raise table.error("sudo_user", "needs `sudo = true`", "add that.")
    health = table.optional("health", str)
    if health is not None and not re.fullmatch(_URL, health):
        raise table.error("health", "must be a URL with no password", "start it with http://.")
    for key in ("health", "flags", "live_check"):
        if table.values.get(key) and "service" not in table and "restart" not in table:
            raise table.error(key, "needs something to restart", "add `service` or `restart`.")
    if (stay_up := table.optional("stay_up", int)) is not None and stay_up < 0:
        raise table.error("stay_up", "cannot be negative", "give it in seconds.")
    return Host(
        name,
        ssh=None if "exec" in table else check_destination(table.optional("ssh", str) or name),
        ssh_options=table.strings("ssh_options"),
        exec=table.strings("exec"),
        restart=table.strings("restart"),
        env=_variables(table.table("env")),
        sudo=bool(table.optional("sudo", bool)),
        sudo_user=user,
        python=table.optional("python", str),
        timeout=table.optional("timeout", int) or timeout,
        require_gpu_receipt=bool(table.optional("require_gpu_receipt", bool)),
        service=table.optional("service", str),
        health=health,
        health_timeout=table.optional("health_timeout", int) or DEFAULT_HEALTH_TIMEOUT,
        log=table.optional("log", str),
        flags=_flags(table),
        live_check=bool(table.optional("live_check", bool)),
        stay_up=DEFAULT_STAY_UP if stay_up is None else stay_up,
        protect=bool(table.optional("protect", bool)),
    )


def _flags(table: Table) -> tuple[str, ...]:
    if flags := table.strings("flags"):
        from patchkit.remote.service.settings import flags_problem

        if problem := flags_problem(flags):
            raise table.error("flags", problem, 'one argument per item: ["--tp-size", "2"].')
    return flags


def _variables(table: Table) -> tuple[tuple[str, str], ...]:
    for name, value in table.values.items():
        if not re.fullmatch(r"(?a)[A-Za-z_]\w*", name):
            raise table.error(name, "is not a variable's name", "use letters, digits and _.")
        if type(value) not in (str, int) or "\0" in str(value):
            raise table.error(name, "must be a string", f'write it as {name} = "...".')
    return tuple((name, str(value)) for name, value in table.values.items())
