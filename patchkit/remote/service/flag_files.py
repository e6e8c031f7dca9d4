"""The file through which a deployment's flags reach a service.

For a systemd unit it is a drop-in, rebuilt from the unit's own text. For a `restart` command it
is a plain file in the host's `.patchkit/`. Either way the service also gets the flags in the
variable PATCHKIT_FLAGS, which a wrapper script must pass on.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from patchkit.errors import BadInput
from patchkit.remote.service import systemd
from patchkit.remote.sglang.launch_command.shell import ScriptReader
from patchkit.remote.sglang.launch_command.unit import UnitSettings, quote, read_text
from patchkit.remote.site import manifest
from patchkit.remote.site.install import Install
from patchkit.remote.text import decode

VARIABLE = "PATCHKIT_FLAGS"
_HEADER = "# Written by patchkit, which replaces this file. Edit the unit, or `flags`, and push."


class FlagFile(NamedTuple):
    path: Path
    unit: str | None

    @classmethod
    def of(cls, install: Install, key: str) -> FlagFile:
        """The flag file of the service with this `Service.key`."""
        if key.endswith(".service"):
            return cls(systemd.UNITS / f"{key}.d" / systemd.DROP_IN, key)
        return cls(install.state / "flags" / key, None)

    def text(self) -> str | None:
        data = manifest.read(self.path)
        return None if data is None else decode(data, "surrogateescape")

    def flags(self) -> list[str]:
        """The flags that the file holds now, whatever the host's history says."""
        text = self.text() or ""
        if not self.unit:
            return text.split()
        try:
            return json.loads(re.findall(r"(?m)^# Flags: (\[.*\])$", text)[0])
        except (IndexError, ValueError):
            return []

    def text_for(self, flags: Sequence[str]) -> str | None:
        """What the file must hold to give the service `flags`. None if there must be no file."""
        if not flags:
            return None
        if not self.unit:
            _require_plain(flags)
            return " ".join(flags) + "\n"
        unit = systemd.show(self.unit)
        own = unit.own_settings()
        lines = [
            _HEADER,
            f"# Flags: {json.dumps(list(flags))}",
            f"# Built from: {manifest.sha256(json.dumps(own.settings).encode())[:16]}",
            "[Service]",
            "Environment=" + quote(f"{VARIABLE}={' '.join(flags)}".replace("%", "%%")),
        ]
        if start := start_lines(own, flags):
            _require_last(unit)
            lines += ["ExecStart=", *(f"ExecStart={line}" for line in start)]
        else:
            _require_plain(flags)
        return "\n".join(lines) + "\n"

    def instruction(self) -> str:
        """What a wrapper script must do."""
        how = f"end the server's command in the script with ${VARIABLE}, unquoted"
        return how if self.unit else f"{how}, or with $(cat {self.path} 2>/dev/null)"


def start_lines(own: UnitSettings, flags: Sequence[str]) -> list[str] | None:
    """The ExecStart= lines with `flags` written in. None where a wrapper hides the command."""
    if (lines := own.with_flags(flags)) is None:
        return None
    env = own.environment()
    for arguments in own.starting(lines).arguments(env):
        # Reading them back shows that a variable has not put a pipe in front of the flags.
        reader = ScriptReader(env, own.folder(), open_files=False)
        if any(command.has(flags) for command in reader.commands(arguments)):
            return lines
    return None


def _require_plain(flags: Sequence[str]) -> None:
    if spaced := [flag for flag in flags if flag.split() != [flag]]:
        raise BadInput(
            f"{spaced[0]!r} in `flags` is empty or has a space, and would not survive ${VARIABLE}",
            "nothing was changed. Write it without spaces, or put that flag in the script itself.",
        )


def _require_last(unit: systemd.Unit) -> None:
    for path in unit.files[1:]:
        if path.name > systemd.DROP_IN and re.search(r"(?m)^\s*ExecStart\s*=", read_text(path)):
            raise BadInput(
                f"{path} sets ExecStart= after patchkit's drop-in, which would undo `flags`",
                f"nothing was changed. Give it a name that sorts before {systemd.DROP_IN}.",
            )
