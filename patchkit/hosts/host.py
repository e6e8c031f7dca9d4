"""A host: how to reach it, which Python it runs SGLang with, and how its service restarts."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

from patchkit.errors import BadInput
from patchkit.tomlfile import Table

DEFAULT_TIMEOUT = 30
DEFAULT_HEALTH_TIMEOUT = 15 * 60  # Large models load slowly.
_URL = r"(?a)https?://([\w.-]+|\[[\da-fA-F:]+\])(:[1-9]\d{0,3}|:[1-6]\d{4})?([/?][!-~]*)?"
KEYS = (
    *("ssh", "ssh_options", "exec", "sudo", "python", "timeout", "require_gpu_receipt", "env"),
    *("service", "restart", "health", "health_timeout", "log"),
)


@dataclass(frozen=True)
class Host:
    """With neither `ssh` nor `exec`, an environment on this machine."""

    name: str
    ssh: str | None = None
    # These may hold tokens, so they are never printed.
    ssh_options: tuple[str, ...] = field(default=(), repr=False)
    exec: tuple[str, ...] = field(default=(), repr=False)
    restart: tuple[str, ...] = field(default=(), repr=False)
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    sudo: bool = False
    python: str | None = None
    timeout: int = DEFAULT_TIMEOUT
    require_gpu_receipt: bool = False
    service: str | None = None
    health: str | None = None
    health_timeout: int = DEFAULT_HEALTH_TIMEOUT
    log: str | None = None

    @property
    def is_local(self) -> bool:
        return not self.ssh and not self.exec

    def shell_command(self) -> list[str]:
        """Start `sh` on the host.

        Everything else travels on its standard input, so it does not matter how many shells
        a transport passes its arguments through.
        """
        shell = ["sudo", "-n", "-H", "sh"] if self.sudo else ["sh"]
        if not self.ssh:
            return [*self.exec, *shell]
        # A fleet's connections lie idle while its canary restarts.
        arguments = [*self.ssh_options, "-oServerAliveInterval=30", "-T", "--", self.ssh, *shell]
        if replacement := os.environ.get("PATCHKIT_SSH"):
            # A plain command takes the shell's place, so that a time-out can end it.
            prefix = "" if re.search(r"[;&|(\n]", replacement) else "exec env "
            return ["sh", "-c", f'{prefix}{replacement} "$@"', "ssh", *arguments]
        return ["ssh", *arguments]

    def service_settings(self) -> dict[str, Any] | None:
        """What the agent needs to restart the service, if one is configured."""
        if not self.service and not self.restart:
            return None
        return {
            "unit": self.service,
            "restart": self.restart,
            "health": self.health,
            "timeout": self.health_timeout,
            "log": self.log,
        }


def check_destination(destination: str) -> str:
    """ssh hands a destination to ProxyCommand's shell, so only plain names pass."""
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
    health = table.optional("health", str)
    if health is not None and not re.fullmatch(_URL, health):
        raise table.error("health", "must be a URL with no password", "start it with http://.")
    if health and "service" not in table and "restart" not in table:
        raise table.error("health", "needs something to restart", "add `service` or `restart`.")
    return Host(
        name,
        ssh=None if "exec" in table else check_destination(table.optional("ssh", str) or name),
        ssh_options=table.strings("ssh_options"),
        exec=table.strings("exec"),
        restart=table.strings("restart"),
        env=_variables(table.table("env")),
        sudo=bool(table.optional("sudo", bool)),
        python=table.optional("python", str),
        timeout=table.optional("timeout", int) or timeout,
        require_gpu_receipt=bool(table.optional("require_gpu_receipt", bool)),
        service=table.optional("service", str),
        health=health,
        health_timeout=table.optional("health_timeout", int) or DEFAULT_HEALTH_TIMEOUT,
        log=table.optional("log", str),
    )


def _variables(table: Table) -> tuple[tuple[str, str], ...]:
    for name, value in table.values.items():
        if not re.fullmatch(r"(?a)[A-Za-z_]\w*", name):
            raise table.error(name, "is not a variable's name", "use letters, digits and _.")
        if type(value) not in (str, int) or "\0" in str(value):
            raise table.error(name, "must be a string", f'write it as {name} = "...".')
    return tuple((name, str(value)) for name, value in table.values.items())
