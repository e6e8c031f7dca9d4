"""Hosts and groups from an Ansible inventory, as `ansible-inventory` reads it."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchkit.errors import BadInput
from patchkit.hosts.host import KEYS, Host, read_host_table
from patchkit.tomlfile import Table


@dataclass(frozen=True)
class Inventory:
    path: Path = Path()
    variables: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Inventory:
        listing = _list(path)
        known = listing.pop("_meta", {}).get("hostvars", {})
        variables = {
            name: known.get(name, {})
            for group in listing.values()
            for name in group.get("hosts", ())
        }
        groups = {
            # An empty group is named as a child but has no entry of its own.
            name: (*group.get("hosts", ()), *filter(listing.get, group.get("children", ())))
            for name, group in listing.items()
            if name not in variables
        }
        return cls(path, variables, groups)

    def host(self, name: str, timeout: int) -> Host | None:
        if name not in self.variables:
            return None
        settings = self._transport(name)
        for key in KEYS:
            if (value := self._get(name, f"patchkit_{key}")) is not None:
                settings[key] = value
        if "exec" in settings:
            settings.pop("ssh", None)
        for key in ("sudo", "require_gpu_receipt"):
            settings[key] = str(settings.get(key)).lower() in ("true", "yes", "on", "1")
        for key in ("timeout", "health_timeout"):
            if str(settings.get(key)).isdigit():  # [group:vars] sections hold only strings.
                settings[key] = int(settings[key])
        return read_host_table(name, Table(self.path, name, settings), timeout)

    def _transport(self, name: str) -> dict[str, Any]:
        def get(*keys: str) -> Any:
            values = (self._get(name, f"ansible_{key}") for key in keys)
            return next((value for value in values if value is not None), None)

        settings = {"sudo": get("become")}
        connection = str(get("connection") or "ssh").rpartition(".")[2]
        if connection == "local":
            return {**settings, "exec": ["env"]}
        if connection not in ("ssh", "smart") and "patchkit_exec" not in self.variables[name]:
            raise BadInput(
                f"{self.path}: {name} uses the connection {connection}",
                "set patchkit_exec for it to a command that enters it.",
            )
        try:
            options = shlex.split(f"{get('ssh_common_args') or ''} {get('ssh_extra_args') or ''}")
        except ValueError as error:
            problem = f"{self.path}: the ssh arguments of {name} do not parse: {error}"
            raise BadInput(problem, "correct their quotes.") from error
        for flag, value in (
            ("-l", get("user", "ssh_user")),
            ("-p", get("port", "ssh_port")),
            ("-i", get("ssh_private_key_file", "private_key_file")),
        ):
            options += [] if value is None else [flag, str(value)]
        return {**settings, "ssh": str(get("host", "ssh_host") or name), "ssh_options": options}

    def _get(self, name: str, key: str) -> Any:
        value = self.variables[name].get(key)
        if "{{" in str(value) or "__ansible_vault" in str(value):
            raise BadInput(
                f"{self.path}: {key} of {name} is a template or is encrypted",
                f"write the value out, or describe {name} in patchkit.toml.",
            )
        return value


def _list(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise BadInput(f"the inventory {path} does not exist", "correct `inventory`.")
    beside = os.path.dirname(sys.executable)
    program = shutil.which("ansible-inventory") or shutil.which("ansible-inventory", path=beside)
    if program is None:
        raise BadInput(f"reading {path} needs ansible-inventory", "install ansible-core.")
    done = subprocess.run(
        [program, "--inventory", str(path), "--list"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        # Otherwise an inventory that does not parse is only a warning, and reads as empty.
        env={**os.environ, "ANSIBLE_INVENTORY_UNPARSED_FAILED": "1"},
        check=False,
    )
    if done.returncode:
        # Its own message quotes the faulty line, which may hold a password.
        raise BadInput(
            f"Ansible cannot read the inventory {path}",
            f"`ansible-inventory -i {shlex.quote(str(path))} --list` shows why.",
        )
    return json.loads(done.stdout, object_hook=lambda value: value.get("__ansible_unsafe", value))
