"""What the agent asks of systemd."""

from __future__ import annotations

import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchkit.errors import BadInput

_PROPERTIES = (
    "LoadState,ActiveState,NRestarts,ExecStart,Environment,EnvironmentFiles,WorkingDirectory"
)


class Unit(NamedTuple):
    """A unit as systemd has loaded it, which is what a restart would run."""

    state: str
    restarts: int
    command: list[str]
    environment: dict[str, str]
    folder: str


def restart_command(unit: str) -> list[str]:
    return ["systemctl", "--no-ask-password", "restart", "--", unit]


def reset_failed(unit: str) -> None:
    """A unit that has hit its start limit refuses even a restart that is asked for."""
    _ask("systemctl", "--no-ask-password", "reset-failed", "--", unit)


def log(unit: str, since: float, lines: int) -> str:
    options = (f"--unit={unit}", f"--since=@{int(since)}", f"--lines={lines}", "--output=cat")
    return _ask("journalctl", "--no-pager", *options)


def units_naming(word: str) -> list[str]:
    """The administrator's services whose files hold `word`."""
    found = set()
    folder = Path("/etc/systemd/system")
    for path in [*folder.glob("*.service"), *folder.glob("*.service.d/*.conf")]:
        with suppress(OSError):
            if word.encode() in path.read_bytes():
                found.add(path.name if path.parent == folder else path.parent.stem)
    return sorted(found)


def show(unit: str) -> Unit:
    properties: dict[str, list[str]] = {}
    for line in _ask("systemctl", "show", f"--property={_PROPERTIES}", "--", unit).splitlines():
        name, _, value = line.partition("=")
        properties.setdefault(name, []).append(value)

    def get(name: str) -> str:
        return properties.get(name, [""])[-1]

    if get("LoadState") != "loaded":
        raise BadInput(
            f"systemd has no unit {unit} ({get('LoadState') or 'systemctl gave no answer'})",
            "correct `service`, or give a `restart` command in its place.",
        )
    environment = _assignments(split_words(get("Environment")))
    for entry in properties.get("EnvironmentFiles", ()):
        with suppress(OSError):
            path = Path(entry.rpartition(" (ignore_errors=")[0])
            environment.update(_assignments(_file_lines(path)))
    started = re.search(r"argv\[\]=(.*?) ; ignore_errors=", get("ExecStart"))
    # systemctl joins the arguments with spaces and drops their quotes.
    command = expand(started[1], environment).split() if started else []
    folder = get("WorkingDirectory").lstrip("!-") or "/"
    return Unit(get("ActiveState"), int(get("NRestarts") or 0), command, environment, folder)


def expand(text: str, environment: dict[str, str]) -> str:
    return re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda m: environment.get(m[1] or m[2], m[0]), text)


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text, comments=True)
    except ValueError:
        return text.split()


def _file_lines(path: Path) -> list[str]:
    text = path.read_text(encoding="utf-8", errors="replace").replace("\\\n", "")
    return [line.strip() for line in text.splitlines() if line.strip()[:1] not in "#;"]


def _assignments(entries: list[str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries)
    return {name.strip(): value.strip().strip("\"'") for name, _, value in pairs}


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")
