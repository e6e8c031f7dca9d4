"""Hosts and groups from an Ansible inventory, reached as Ansible would reach them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from patchkit.errors import BadInput
from patchkit.remote.host_settings import ROLE_KEYS, BadSetting, ansible_boolean, from_ansible
from patchkit.targets.host import Host
from patchkit.tomlfile import Table

# The variables that set each of Ansible's options, without `ansible_`. As in its plugins, the last
# that is set wins, and any of them wins over the environment and ansible.cfg.
_VARIABLES = {
    "host": ("host", "ssh_host"),
    "remote_user": ("user", "ssh_user"),
    "port": ("port", "ssh_port"),
    "private_key_file": ("private_key_file", "ssh_private_key_file"),
    "host_key_checking": ("host_key_checking", "ssh_host_key_checking"),
    "become_user": ("become_user", "sudo_user"),
    "become_exe": ("become_exe", "sudo_exe"),
}


@dataclass(frozen=True)
class Inventory:
    path: Path = Path()
    variables: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """What ansible.cfg and the environment set."""
    folder: Path | None = None
    """Where Ansible would run, if not here. Relative paths in ssh's options start there."""

    @classmethod
    def load(cls, path: Path, root: Path) -> Self:
        """An ansible.cfg in `root` counts from any folder that has none of its own."""
        if not path.exists():
            raise BadInput(f"the inventory {path} does not exist", "correct `inventory`.")
        is_chosen = "ANSIBLE_CONFIG" in os.environ or os.path.exists("ansible.cfg")
        folder = root if not is_chosen and (root / "ansible.cfg").exists() else None
        with ThreadPoolExecutor() as pool:  # Each takes a second to start.
            options = pool.submit(_options, folder)
            command = ["ansible-inventory", "-i", os.path.abspath(path), "--list"]
            listing = _ask(command, folder, f"the inventory {path}")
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
        return cls(path, variables, groups, options.result(), folder)

    def host(self, name: str, timeout: int) -> Host | None:
        if name not in self.variables:
            return None
        try:
            given = from_ansible(self.variables[name])
            own = {key: value for key, value in given.items() if key not in ROLE_KEYS}
            for key in own:
                self._variable(name, f"patchkit_{key}")
            transport = {} if "exec" in own else self._transport(name)
            settings = ({} if own.get("sudo") is False else self._become(name)) | transport | own
        except BadSetting as bad:
            raise BadInput(f"{self.path}: {bad.key} of {name} {bad.problem}", bad.hint) from None
        if not settings["sudo"]:
            settings.pop("sudo_user", None)
        host = Host.read(name, Table(self.path, name, settings), timeout)
        executable = str(self._option(name, "ssh_executable") or "ssh")
        return replace(host, start_in=self.folder, ssh_executable=executable)

    def _become(self, name: str) -> dict[str, Any]:
        become = ansible_boolean("ansible_become", self._option(name, "become") or False)
        user = str(self._option(name, "become_user") or "root")
        is_needed = become and user != self._option(name, "remote_user")
        method = self._option(name, "become_exe") or self._option(name, "become_method") or "sudo"
        if is_needed and re.split("[./]", str(method))[-1] != "sudo":
            raise BadInput(
                f"{self.path}: {name} becomes {user} by {method}, and patchkit can use only sudo",
                f'set patchkit_sudo=false, and patchkit_exec to a command such as ["ssh", '
                f'"{name}", "{method}"].',
            )
        return {"sudo": is_needed} | ({} if user == "root" else {"sudo_user": user})

    def _transport(self, name: str) -> dict[str, Any]:
        connection = str(self._option(name, "connection") or "ssh").rpartition(".")[2]
        if connection == "local":
            return {"exec": ["env"]}
        if connection not in ("ssh", "smart"):
            raise BadInput(
                f"{self.path}: {name} uses the connection {connection}",
                "set patchkit_exec for it to a command that enters it.",
            )
        # ssh takes the first value that it is given, so this order is Ansible's.
        options = self._words(name, "ssh_args")
        checking = self._option(name, "host_key_checking")
        if checking is not None and not ansible_boolean("host_key_checking", checking):
            options.append("-oStrictHostKeyChecking=no")
        for flag, key in (("-l", "remote_user"), ("-p", "port"), ("-i", "private_key_file")):
            options += [flag, str(value)] if (value := self._option(name, key)) else []
        options += self._words(name, "ssh_common_args") + self._words(name, "ssh_extra_args")
        return {"ssh": str(self._option(name, "host") or name), "ssh_options": options}

    def _words(self, name: str, option: str) -> list[str]:
        try:
            return shlex.split(str(self._option(name, option) or ""))
        except ValueError as error:
            problem = f"{self.path}: the ssh arguments of {name} do not parse: {error}"
            raise BadInput(problem, "correct their quotes.") from error

    def _option(self, name: str, option: str) -> Any:
        for key in reversed(_VARIABLES.get(option, (option,))):
            if (value := self._variable(name, f"ansible_{key}")) is not None:
                return value
        return self.options.get(option)

    def _variable(self, name: str, key: str) -> Any:
        value = self.variables[name].get(key)
        if re.search(r"\{[{%]|__ansible_vault", str(value)):
            raise BadInput(
                f"{self.path}: {key} of {name} is a template or is encrypted",
                f"write the value out, or describe {name} in patchkit.toml.",
            )
        return value


def _options(folder: Path | None) -> dict[str, Any]:
    """The options of Ansible's ssh and sudo plugins that differ from their defaults."""
    command = ["ansible-config", "dump", "--only-changed", "--type=all", "--format=json"]
    dump = _ask(command, folder, "its configuration")
    general = {entry.get("name"): entry.get("value") for entry in dump}
    options = {"become": general.get("DEFAULT_BECOME")}
    options["become_method"] = general.get("DEFAULT_BECOME_METHOD")
    options["connection"] = general.get("DEFAULT_TRANSPORT")
    for kind, plugin in (("CONNECTION_PLUGINS", "ssh"), ("BECOME_PLUGINS", "sudo")):
        for plugins in (found for entry in dump for found in entry.get(kind, ())):
            options |= {entry["name"]: entry["value"] for entry in plugins.get(plugin, ())}
    # Only the general setting has made a relative path start at ansible.cfg, as Ansible uses it.
    return options | {"private_key_file": general.get("DEFAULT_PRIVATE_KEY_FILE")}


def _ask(command: list[str], folder: Path | None, subject: str) -> Any:
    name, beside = command[0], os.path.dirname(sys.executable)
    if (program := shutil.which(name) or shutil.which(name, path=beside)) is None:
        raise BadInput(f"reading {subject} needs {name}", "install ansible-core.")
    # Otherwise a file that does not parse is only a warning, and its hosts and guards are lost.
    strict = ("ANSIBLE_INVENTORY_UNPARSED_FAILED", "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED")
    environment = os.environ | dict.fromkeys(strict, "1") | {"ANSIBLE_VERBOSITY": "0"}
    if sys.flags.utf8_mode:  # Ansible refuses to run in a locale that is not UTF-8.
        environment["LC_ALL"] = "C.UTF-8"
    done = subprocess.run(
        [program, *command[1:]],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    try:
        done.check_returncode()
        return json.loads(done.stdout, object_hook=lambda it: it.get("__ansible_unsafe", it))
    except (subprocess.CalledProcessError, ValueError):
        # Its own message quotes the faulty line, which may hold a password.
        hint = f"`{shlex.join(command)}` shows why."
        raise BadInput(f"Ansible cannot read {subject}", hint) from None
