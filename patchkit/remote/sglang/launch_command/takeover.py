"""Give a starting SGLang server the flags that patchkit deployed for its service.

A host with `flags` has this file as `sglang/_patchkit_flags.py`, ending in a call of `take`, and
`sglang/__init__.py` imports it first. So it may import nothing from patchkit.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

DEFAULT_PORT = "30000"
MODULE = "sglang.launch_server"
REMOVE = "!"  # In front of a flag's name, in a host's `flags`.
TAKEN = "PATCHKIT_TAKEN"  # In a server's environment: the flags that it took, and what gave way.


def take(services: Mapping[str, Mapping[str, Any]]) -> None:
    """If this process is a server of one of `services`, start it afresh with that one's flags.

    It keeps its process id. SGLang reads the flags as it reads any others, and `ps` shows them.
    """
    if json.loads(os.environ.get(TAKEN, "{}")).get("pid") == os.getpid():
        return
    words = sys.orig_argv
    for service in services.values():
        at = first_flag(words)
        if at is None and service["launcher"] in words:
            at = words.index(service["launcher"]) + 1
        if at and (service["unit"] in control_groups() or _port(words[at:]) in service["ports"]):
            own, flags = words[at:], service["flags"]
            replaced = [w for g in split(own) if name_of(g) in names_in(flags) for w in g]
            taken = {"pid": os.getpid(), "flags": flags, "replaced": replaced}
            os.environ[TAKEN] = json.dumps(taken)
            os.execv(sys.executable, [*words[:at], *edited(own, flags)])


def edited(own: Sequence[str], flags: Sequence[str]) -> list[str]:
    """`own` without the flags that `flags` names, and then those of `flags` that are no removal."""
    names = names_in(flags)
    kept = [group for group in split(own) if name_of(group) not in names]
    added = [group for group in split(flags) if not group[0].startswith(REMOVE)]
    return [word for group in (*kept, *added) for word in group]


def split(flags: Sequence[str]) -> list[list[str]]:
    """Each long flag, or removal of one, with the words that follow it."""
    groups: list[list[str]] = []
    for word in flags:
        if word.startswith(("--", f"{REMOVE}--")) or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def name_of(group: Sequence[str]) -> str:
    return group[0].lstrip(REMOVE).partition("=")[0]


def names_in(flags: Sequence[str]) -> set[str]:
    return set(map(name_of, split(flags)))


def first_flag(words: Sequence[str]) -> int | None:
    """Where the server's own arguments begin."""
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        is_file = word == "sglang/launch_server.py" or word.endswith("/sglang/launch_server.py")
        if (
            (word == MODULE and before.startswith("-") and before.endswith("m"))
            or word == f"-m{MODULE}"
            or (is_file and " -" not in word)
            or (word == "serve" and os.path.basename(before) == "sglang")
        ):
            return at + 1
    return None


def value_of(flags: Sequence[str], *names: str) -> str | None:
    """The last value given for a flag; empty if it has none, and None if it is absent."""
    groups = [group for group in split(flags) if name_of(group) in names]
    return (groups[-1][0].partition("=")[2] or "".join(groups[-1][1:2])) if groups else None


def flags_in_config(flags: Sequence[str], folder: str = ".") -> list[str]:
    """The settings of the --config file in `flags`."""
    if not (name := value_of(flags, "--config")):
        return []
    try:
        yaml = importlib.import_module("yaml")  # SGLang's own Python has it.
        settings = dict(yaml.safe_load(Path(folder, name).read_bytes()))
    except Exception:  # SGLang will say what is wrong with the file, if anything is.
        return []
    found = []
    for key, value in settings.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            found += ["--" + str(key).replace("_", "-"), *map(str, values)]
    return found


def control_groups(pid: int | str = "self") -> list[str]:
    """The groups that a process is in, outermost first. systemd names them after its units."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cgroup").read_text().replace("\n", "/").split("/")
    return []


def _port(flags: Sequence[str]) -> str:
    return value_of([*flags_in_config(flags), *flags], "--port") or DEFAULT_PORT
