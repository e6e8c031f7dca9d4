"""Will the service's flags still be understood by the incoming tree?"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.plan import Change
from patchkit.remote.package import manifest
from patchkit.remote.service.servers import Launch, flag_values

Flag = tuple[str, str | None]
_NEAR = 400  # Bytes between a flag's name and one of its choices.


def flags_of(launches: Sequence[Launch]) -> list[Flag]:
    """Their flags, and those in the YAML file that --config names."""
    flags = []
    for launch in launches:
        for flag, value in flag_values(launch.flags):
            flags.append((flag, value))
            if flag == "--config" and value:
                flags += _from_yaml(Path(launch.folder, value))
    return list(dict.fromkeys(flags))


def _from_yaml(path: Path) -> list[Flag]:
    text = path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
    entries = re.findall(r"""(?m)^(\w[\w-]*): *["']?([^\s"'#\[]*)""", text)
    return [(f"--{key.replace('_', '-')}", value or None) for key, value in entries]


def uses(flags: Sequence[Flag], enabling: str) -> bool:
    """Whether `flags` hold all of `enabling`, which is a series' `enabled_by`."""
    have = {(flag, (value or "").lower()) for flag, value in flags}
    return all(
        (flag, value.lower()) in have if value else flag in dict(have)
        for flag, value in flag_values(enabling.split())
    )


def dropped(state: PackageState, changes: Sequence[Change], flags: Sequence[Flag]) -> list[str]:
    """The flags and choices that the outgoing files spell out and no incoming file does.

    This reads only text, so it works where SGLang does not import, and for choices that the
    parser passes and later code rejects.
    """
    package = state.install.package
    outgoing = b"\n".join(
        manifest.read(package / change.path) or b""
        for change in changes
        if change.path[-3:] == ".py"
    ).lower()
    enabling: Mapping[str, str] = state.current["enabled_by"] if state.current else {}
    declared = {
        (flag, (value or "").lower())
        for text in enabling.values()
        for flag, value in flag_values(text.split())
    }
    lost = []
    for flag, value in flags:
        name = b"[-_]".join(map(re.escape, os.fsencode(flag[2:].lower()).split(b"-")))
        if re.search(name, outgoing) and not _mentions(state, changes, name):
            lost.append(flag)
        elif value and re.fullmatch(r"[A-Za-z][\w-]*", value):
            word = os.fsencode(value.lower())
            is_choice = (flag, value.lower()) in declared or any(
                re.search(name, _lead_up(outgoing, found.start()))
                for found in re.finditer(rb"""["']%s["']""" % word, outgoing)
            )
            if is_choice and not _mentions(state, changes, rb"%s\b" % word):
                lost.append(f"{flag} {value}")
    return lost


def _lead_up(text: bytes, end: int) -> bytes:
    """What comes just before `end`, from the last definition of a flag on."""
    return re.split(rb"""["']--""", text[max(0, end - _NEAR) : end])[-1]


def _mentions(state: PackageState, changes: Sequence[Change], pattern: bytes) -> bool:
    return any(re.search(pattern, text.lower()) for text in _incoming(state, changes))


def _incoming(state: PackageState, changes: Sequence[Change]) -> Iterator[bytes]:
    """The incoming tree's sources, likeliest first. Stray files have no say."""
    changed = {change.path: change.data for change in changes}
    paths = (path for path in {*changed, *state.pristine, *state.files} if path[-3:] == ".py")
    for path in sorted(paths, key=lambda path: ("arg" not in path, path not in changed)):
        data = changed[path] if path in changed else manifest.read(state.install.package / path)
        yield data or b""
