"""What an SGLang server is started with: its flags, its environment and its working directory."""

from __future__ import annotations

import importlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from patchkit.remote.redact import secrets_in

MODEL_FLAGS = ("--model-path", "--model")
DEFAULT_PORT = "30000"
_MODULE = "sglang.launch_server"


class Command(NamedTuple):
    """`program` is the words before the flags, such as `python -m sglang.launch_server`."""

    flags: tuple[str, ...]
    env: Mapping[str, str] = MappingProxyType({})
    folder: str = "."
    program: tuple[str, ...] = ()

    def value_of(self, *names: str) -> str | None:
        """The last value given for a flag; empty if it has none, and None if it is absent."""
        values = [value for name, value in flag_values(self.flags) if name in names]
        return values[-1] if values else None

    def has(self, flags: Sequence[str]) -> bool:
        """Whether each of `flags` is in effect: given, and not overridden by a later one."""
        last = {group[0]: group for group in flag_groups(self.flags)}
        wanted = {group[0]: group for group in flag_groups(flags)}
        return all(last.get(name) == group for name, group in wanted.items())

    def switches_on(self, enabled_by: str) -> bool:
        """Whether it has a series' `enabled_by` flags. SGLang ignores the case of their values."""
        have = {name: value.lower() for name, value in flag_values(self.flags)}
        wanted = flag_values(enabled_by.lower().split())
        return all(have.get(name) == value if value else name in have for name, value in wanted)

    def secrets(self) -> list[str]:
        """The values of its flags and variables that must not be shown."""
        return secrets_in([*flag_values(self.flags), *self.env.items()])

    def with_config(self) -> Command:
        """With the settings of its --config file as flags, ahead of those that override them."""
        name = self.value_of("--config")
        flags = _flags_in_config(Path(self.folder, name)) if name else []
        return self._replace(flags=(*flags, *self.flags))

    def edited(
        self,
        add: Sequence[str] = (),
        remove: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> Command:
        """Flags in `add` take the place of those of the same name."""
        gone = {*remove, *(name for name, _ in flag_values(add))}
        kept = (group for group in _split(self.flags) if _name(group[0]) not in gone)
        flags = (*(word for group in kept for word in group), *add)
        return self._replace(flags=flags, env={**self.env, **(env or {})})

    @property
    def host(self) -> str:
        return self.value_of("--host") or "127.0.0.1"

    @property
    def port(self) -> str:
        return self.value_of("--port") or DEFAULT_PORT

    @property
    def python(self) -> str | None:
        """The path of the Python that runs it, or None if the command does not settle that."""
        names = [os.path.basename(word) for word in self.program]
        at = max((at for at, name in enumerate(names) if name.startswith("python")), default=None)
        program = self.program[at] if at is not None else None
        if program is None and names[-2:] == ["sglang", "serve"]:
            program = self.program[-2]
        if program and "/" not in program:
            # `uv run` and `conda run` look the program up in an environment of their choice.
            path = None if "run" in names else self.env.get("PATH")
            program = shutil.which(program, path=path) if path else None
        if not program or "$" in program:
            return None
        found = os.path.normpath(os.path.join(self.folder, program))
        return found if at is not None else os.path.join(os.path.dirname(found), "python")

    @property
    def shadow(self) -> Path | None:
        """A copy of SGLang that Python finds before the one in site-packages.

        It looks in PYTHONPATH, and first in a script's folder or, with -m, the working directory.
        """
        options = set(self.program)
        ahead = []
        if self.program and not (options & {"-I", "-P"} or self.env.get("PYTHONSAFEPATH")):
            last = self.program[-1]
            if last.endswith(_MODULE) or "-m" in self.program[-2:]:
                ahead.append(".")
            elif last != "serve":
                ahead.append(os.path.dirname(os.path.realpath(os.path.join(self.folder, last))))
        if self.env.get("PYTHONPATH") and not options & {"-I", "-E"}:
            ahead += self.env["PYTHONPATH"].split(":")
        copies = (os.path.join(self.folder, entry, "sglang") for entry in ahead)
        return next((Path(c).resolve() for c in copies if os.path.isfile(f"{c}/__init__.py")), None)


class WrittenWord(NamedTuple):
    """A word in the text of a command: where it stands, and the arguments that it becomes.

    `varies`: it holds a variable, so it may become other arguments at the next start.
    """

    start: int
    end: int
    values: Sequence[str]
    varies: bool


def command_in(
    words: Sequence[str], env: Mapping[str, str] | None = None, folder: str = "."
) -> Command | None:
    """Read `python -m sglang.launch_server`, `python .../launch_server.py` or `sglang serve`.

    Wrappers and NAME=VALUE words may come first.
    """
    at = _first_flag(words)
    if at is None:
        return None
    program, flags = tuple(words[:at]), tuple(words[at:])
    command = Command(flags, {**(env or {}), **assignments_in(program)}, folder, program)
    if program[-1] != "serve":
        return command
    if flags and not flags[0].startswith(("-", "$")):
        command = command._replace(flags=("--model-path", *flags))
    return command.edited(remove=["--model-type"])  # `sglang serve` takes this one for itself.


def rewrite_flags(
    text: str, words: Sequence[WrittenWord], flags: Sequence[str], quote: Callable[[str], str]
) -> str | None:
    """`text`, with `flags` in place of those of the same name. None if `words` start no server.

    Variables stay as they are written. A flag whose value is a variable stays too, and is
    overridden, since SGLang takes the last value that it is given.
    """
    owners = [number for number, word in enumerate(words) for _ in word.values]
    at = _first_flag([value for word in words for value in word.values])
    if at is None:
        return None
    groups: list[list[WrittenWord]] = [[]]
    for word in words[owners[at - 1] + 1 :]:
        if not word.values or word.values[0].startswith("--"):
            groups.append([])
        groups[-1].append(word)
    names = {name for name, _ in flag_values(flags)}
    end = words[-1].end
    text = " ".join([text[:end], *map(quote, flags)]) + text[end:]
    for group in reversed(groups[1:]):
        if not any(word.varies for word in group) and _name(group[0].values[0]) in names:
            for word in reversed(group):
                start = word.start - (text[word.start - 1] == " ")
                text = text[:start] + text[word.end :]
    return text


def flag_groups(flags: Sequence[str]) -> list[list[str]]:
    """Each long flag with its values. `--name=value` becomes two words."""
    return [[*g[0].split("=", 1), *g[1:]] for g in _split(flags) if g[0].startswith("--")]


def flag_values(flags: Sequence[str]) -> list[tuple[str, str]]:
    """Each long flag with its first value, which is empty if it has none."""
    return [(group[0], "".join(group[1:2])) for group in flag_groups(flags)]


def assignments_in(words: Iterable[str]) -> dict[str, str]:
    """The words of the form NAME=VALUE."""
    pairs = (word.partition("=") for word in words)
    return {name: value for name, equals, value in pairs if equals and name.isidentifier()}


def _flags_in_config(path: Path) -> list[str]:
    try:
        yaml = importlib.import_module("yaml")  # SGLang's own Python has it.
        settings = dict(yaml.safe_load(path.read_bytes()))
    except Exception:  # SGLang will say what is wrong with the file, if anything is.
        return []
    flags = []
    for key, value in settings.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            flags += ["--" + str(key).replace("_", "-"), *map(str, values)]
    return flags


def _first_flag(words: Sequence[str]) -> int | None:
    """Where the server's own arguments begin."""
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        is_file = word == "sglang/launch_server.py" or word.endswith("/sglang/launch_server.py")
        if (
            (word == _MODULE and before.startswith("-") and before.endswith("m"))
            or word == f"-m{_MODULE}"
            or (is_file and " -" not in word)
            or (word == "serve" and os.path.basename(before) == "sglang")
        ):
            return at + 1
    return None


def _split(flags: Sequence[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in flags:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def _name(word: str) -> str:
    return word.partition("=")[0]
