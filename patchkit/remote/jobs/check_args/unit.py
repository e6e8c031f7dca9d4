"""The command that a systemd unit starts, read as systemd.syntax(7) and .service(5) say."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from patchkit.errors import BadInput
from patchkit.remote.jobs.check_args.command import Command, assignments_in, command_in

MAX_BYTES = 1 << 20
_SHELLS = ("sh", "bash", "dash", "zsh")
_PASS_FLAGS = "or pass the server's flags after `--`, without --unit."

_PIECE = r"""\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_WORD = re.compile(rf"""\s*((?:{_PIECE}|[^\s"'\\])+)""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|[0-7]{3}|u[0-9a-fA-F]{4}|[abfnrtv\\\"'s;])")
_FILE_VALUE = re.compile(
    r"""(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(?:'([^']*)'|"((?:\\(?s:.)|[^"\\])*)"|((?:\\(?s:.)|.)*))"""
)


def read_unit(path: Path, text: str | None = None) -> Command:
    """`text` stands for the file and its drop-ins, as `systemctl cat` prints them."""
    settings = _service_settings(path, unit_text(path) if text is None else text)
    words = [word for value in settings["Environment"] for word in _words(value, path)]
    env = assignments_in(words)
    for value in settings["EnvironmentFile"]:
        env |= _environment_file(value, path)
    if not settings["ExecStart"]:
        raise BadInput(
            f"{path} has no ExecStart= in a [Service] section", f"name the unit, {_PASS_FLAGS}"
        )
    folder = "".join(settings["WorkingDirectory"][-1:]).lstrip("-") or "/"
    for line in settings["ExecStart"]:
        if command := _command(line, env, path):
            return replace(command, env=env | dict(command.env), folder=folder)
    raise BadInput(
        f"ExecStart= in {path} runs neither `python -m sglang.launch_server` nor `sglang serve`",
        f"patchkit does not run wrapper scripts: start SGLang from the unit, {_PASS_FLAGS}",
    )


def unit_text(path: Path) -> str:
    """The unit's file, then its drop-ins."""
    drop_ins = sorted(path.parent.joinpath(f"{path.name}.d").glob("*.conf"))
    return "\n\n".join(map(_read, [path, *drop_ins]))


def decode(data: bytes, name: object) -> str:
    if len(data) > MAX_BYTES:
        raise BadInput(f"{name} is over the limit of 1 MiB", "name a systemd unit file.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise BadInput(f"{name} is not UTF-8 text", "save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _read(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return decode(stream.read(MAX_BYTES + 1), path)
    except OSError as error:
        hint = "check the path. With --on HOST, a file that is not here is read there."
        raise BadInput(f"cannot read {path}: {error.strerror}", hint) from error


def _service_settings(path: Path, text: str) -> dict[str, list[str]]:
    keys = ("ExecStart", "Environment", "EnvironmentFile", "WorkingDirectory")
    settings: dict[str, list[str]] = {key: [] for key in keys}
    section = ""
    for line in _logical_lines(text, path):
        key, _, value = (part.strip() for part in line.partition("="))
        if line.startswith("["):
            section = line
        elif section == "[Service]" and key in settings:
            # An empty value clears the list, which is how a drop-in replaces a command.
            settings[key] = [*settings[key], _specified(value, path)] if value else []
    return settings


def _logical_lines(text: str, path: Path) -> Iterator[str]:
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.lstrip()[:1] in ("#", ";"):  # Also in the middle of a continued line.
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            parts.append(line[:-1])
        elif line.rstrip().endswith(" \\"):
            raise BadInput(
                f"{path}:{number}: there is a blank after the backslash",
                "remove it: a line is continued when it ends in the backslash.",
            )
        else:
            yield " ".join([*parts, line]).strip()
            parts = []


def _specified(value: str, path: Path) -> str:
    """Fill in the specifiers that the file's name settles, and the home folder."""
    prefix, _, instance = path.stem.partition("@")
    known = {"%": "%", "n": path.name, "N": path.stem, "p": prefix, "h": os.path.expanduser("~")}
    if instance:
        known |= {"i": instance, "I": instance.replace("-", "/")}
    return re.sub(r"%(.)", lambda match: known.get(match[1], match[0]), value)


def _words(text: str, path: Path) -> list[str]:
    words, at = [], 0
    while match := _WORD.match(text, at):
        words.append(re.sub(f"{_ESCAPE.pattern}|{_PIECE}", _unquoted, match[1]))
        at = match.end()
    if text[at:].strip():
        raise BadInput(f"{path} has a quote that is never closed", "close it.")
    return words


def _unquoted(piece: re.Match[str]) -> str:
    text = piece[0][1:-1] if piece[0][0] in "\"'" else piece[0]
    special = {"s": " ", ";": ";"}
    return _ESCAPE.sub(lambda m: special.get(m[1]) or codecs.decode(m[0], "unicode_escape"), text)


def _command(line: str, env: dict[str, str], path: Path) -> Command | None:
    bare = line.lstrip("@-:+!|")
    prefixes = line[: len(line) - len(bare)]
    words = _words(bare, path)
    if ":" not in prefixes:
        words = [part for word in words for part in _substituted(word, env, path)]
    if command := command_in(list(takewhile(lambda word: word != ";", words))):
        return command
    if any(os.path.basename(word) in _SHELLS for word in words[:-1]):
        return _shell_command(words[-1], env, path)
    return None


def _substituted(word: str, env: dict[str, str], path: Path) -> list[str]:
    """`$NAME` alone becomes any number of words, and `${NAME}` a part of one."""
    if re.fullmatch(r"\$\w+", word):
        return _words(env.get(word[1:], ""), path)
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda m: env.get(m[1], "") if m[1] else "$", word)]


def _shell_command(script: str, env: dict[str, str], path: Path) -> Command | None:
    """The server's part of a one-line script. The script is read, never run."""
    expanded = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda m: env.get(m[1] or m[2], m[0]), script)
    lexer = shlex.shlex(re.sub(r"\s\d+>", " >", expanded), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        command = command_in(list(lexer))
    except ValueError:
        raise BadInput(f"{path} has a quote that is never closed", "close it.") from None
    if command is None:
        return None
    flags = tuple(takewhile(lambda word: not word or word.strip(";&|<>)"), command.flags))
    if unknown := [flag for flag in flags if "$" in flag or "`" in flag]:
        raise BadInput(
            f"only a shell can say what {unknown[0]} in {path} stands for",
            f"set it with Environment=, {_PASS_FLAGS}",
        )
    return replace(command, flags=flags)


def _environment_file(value: str, unit: Path) -> dict[str, str]:
    pattern = Path(value.removeprefix("-"))
    files = sorted(pattern.parent.glob(pattern.name)) if pattern.name else []
    if not files and not value.startswith("-"):
        raise BadInput(
            f"{unit} needs EnvironmentFile={value}, which is not here",
            "check the unit where it runs, with --on HOST.",
        )
    env = {}
    for file in files:
        for name, single, double, plain in _FILE_VALUE.findall(_read(file)):
            quoted = re.sub(r'\\([\\"`$])|\\\n', r"\1", double)
            env[name] = single or quoted or re.sub(r"\\(.)|\\\n", r"\1", plain.strip())
    return env
