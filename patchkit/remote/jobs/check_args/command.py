"""What a server is started with, and the edits that a known fix makes to it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

MODEL_FLAGS = ("--model-path", "--model")


@dataclass(frozen=True)
class Command:
    flags: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str = "."

    def value_of(self, *names: str) -> str | None:
        """The last value given for a flag; empty if it has none, and None if it is absent."""
        found = None
        for group in self._groups():
            name, equals, value = group[0].partition("=")
            if name in names:
                found = value if equals else "".join(group[1:2])
        return found

    def edited(
        self,
        add: Sequence[str] = (),
        remove: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> Command:
        """Flags in `add` take the place of those of the same name."""
        gone = {*remove, *(word for word in add if word.startswith("--"))}
        kept = (group for group in self._groups() if group[0].partition("=")[0] not in gone)
        flags = (*(word for group in kept for word in group), *add)
        return replace(self, flags=flags, env={**self.env, **(env or {})})

    def _groups(self) -> list[list[str]]:
        groups: list[list[str]] = []
        for word in self.flags:
            if word.startswith("--") or not groups:
                groups.append([])
            groups[-1].append(word)
        return groups


def command_in(words: Sequence[str]) -> Command | None:
    """Read `[NAME=VALUE] python -m sglang.launch_server ...` or `sglang serve ...`."""
    for at, word in enumerate(words):
        flags, env = tuple(words[at + 1 :]), assignments_in(words[:at])
        if word.endswith(("sglang.launch_server", "sglang/launch_server.py")):
            return Command(flags, env)
        if word == "serve" and at and os.path.basename(words[at - 1]) == "sglang":
            named = ("--model-path", *flags) if flags and flags[0][:1] != "-" else flags
            return Command(named, env).edited(remove=["--model-type"])
    return None


def assignments_in(words: Iterable[str]) -> dict[str, str]:
    """The words of the form NAME=VALUE."""
    pairs = (word.partition("=") for word in words)
    return {name: value for name, equals, value in pairs if equals and name.isidentifier()}
