"""Find the server's command in a shell script.

The script is read from top to bottom. Assignments, `cd` and `source` are followed. What only a
shell can work out stays in the flags as it is written: `$(nproc)`, or a variable that is set in a
branch.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from patchkit.errors import BadInput
from patchkit.remote.sglang.launch_command.command import Command, assignments_in, command_in
from patchkit.remote.text import decode

_SHELLS = ("sh", "bash", "dash", "zsh")
_KEYWORDS = ("then", "else", "do", "{", "exec", "export")
_DEPTH = {"if": 1, "case": 1, "{": 1, "fi": -1, "esac": -1, "}": -1}
_TESTS = ("[", "[[", "test")
_MAX_SCRIPT = 1 << 16
_MAX_FILES = 16  # Scripts that call or source one another.

_PIECE = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\([^()]*\)|\$\{[^{}]*\}|`[^`]*`"""
_TOKEN = re.compile(
    r"""\\\n|\#[^\n]*|(?P<redirect>(?:\d|&)?[<>]+[&|]?)|(?P<end>&&|\|\||[;&|()\n])"""
    rf"""|(?P<word>(?:{_PIECE}|[^\s;&|()<>'"\\`])+)|(?P<unclosed>['"`])""",
    re.DOTALL,
)
_VARIABLE = r"\$(?:(?P<name>\w+|@)|\{(?P<braced>\w+|@)(?::?-(?P<default>[^{}]*))?\})"
_BREAK = "\0"  # Where an unquoted variable is split into words.


def is_uncertain(word: str) -> bool:
    """Whether a word of a script's command holds something that only a shell can work out."""
    return "$" in word or "`" in word


class ScriptReader:
    """Follows a command through `bash -c` and, with `open_files`, through the scripts it names."""

    def __init__(self, env: Mapping[str, str], folder: str, *, open_files: bool) -> None:
        self._env, self._folder = dict(env), folder
        self._files_left = _MAX_FILES if open_files else 0
        self._in_branch = False
        self._unsure: set[str] = set()
        self.has_script = False
        self.branches = False
        """Whether one of the commands that were found is in a branch, and may never run."""

    def commands(self, words: Sequence[str]) -> list[Command]:
        """The servers that the command `words` may start."""
        if command := command_in(words, self._env, self._folder):
            self.branches |= self._in_branch
            return [command]
        if (at := _inline_script(words)) is not None:
            self._env.update(assignments_in(words[:at]))
            return self._run(words[at], words[at + 2 :])
        for at, word in enumerate(words):
            is_argument = at and os.path.basename(words[at - 1]) in _SHELLS
            text = self._read(word)
            if text and (is_argument or text.startswith("#!") or word.endswith(".sh")):
                self._env.update(assignments_in(words[:at]))
                return self._run(text, words[at + 1 :])
        return []

    def _run(self, script: str, arguments: Sequence[str]) -> list[Command]:
        self.has_script, outside = True, self._in_branch
        special = {str(number): word for number, word in enumerate(arguments, 1)}
        special["@"] = _BREAK.join(arguments)
        found = []
        for written, in_branch in _with_branches(script):
            self._in_branch = outside or in_branch
            env = {**self._env, **special, **{name: f"${name}" for name in self._unsure}}
            words = [value for word in written for value in _expand(word, env)]
            while words and words[0] in _KEYWORDS:
                del words[0]
            if len(assignments_in(words)) == len(words):
                self._assign(assignments_in(words))
            elif words[0] == "cd" and words[1:]:
                self._folder = os.path.join(self._folder, words[-1])
            elif words[0] in ("source", ".") and words[1:]:
                found += self._source(words[1], arguments)
            elif words[0] not in ("echo", "printf", "pkill", "pgrep"):
                found += self.commands(words)
            if not in_branch and (written[0] == "exit" or (written[0] == "exec" and found)):
                break
        self._in_branch = outside
        return found

    def _assign(self, values: Mapping[str, str]) -> None:
        if self._in_branch:
            self._unsure.update(values)
        else:
            self._unsure.difference_update(values)
            self._env.update(values)

    def _source(self, path: str, arguments: Sequence[str]) -> list[Command]:
        if not path.endswith("bin/activate"):
            return self._run(self._read(path) or "", arguments)
        programs = os.path.normpath(os.path.join(self._folder, os.path.dirname(path)))
        self._env["PATH"] = f"{programs}:{self._env.get('PATH', os.defpath)}"
        return []

    def _read(self, name: str) -> str | None:
        path = os.path.join(self._folder, name)
        with suppress(OSError, ValueError):
            if self._files_left and os.path.isfile(path) and os.path.getsize(path) < _MAX_SCRIPT:
                self._files_left -= 1
                with open(path, "rb") as stream:
                    return decode(stream.read(), "surrogateescape")
        return None


def _inline_script(words: Sequence[str]) -> int | None:
    """Which of `words` is the TEXT of `bash -c TEXT`."""
    shell = next((at for at, w in enumerate(words) if os.path.basename(w) in _SHELLS), len(words))
    options = range(shell + 1, len(words) - 1)
    return next((at + 1 for at in options if re.fullmatch(r"-[a-z]*c[a-z]*", words[at])), None)


def _with_branches(script: str) -> Iterator[tuple[list[str], bool]]:
    """Each command, and whether it may not run: in an `if`, a `case` or a function, or after
    `||` or `TEST &&`."""
    depth, is_guarded = 0, False
    for words, end in _simple_commands(script):
        leading = words[2:] if words[0] == "function" else words
        for word in takewhile(lambda word: word in (*_DEPTH, *_KEYWORDS), leading):
            depth = max(0, depth + _DEPTH.get(word, 0))
        yield words, depth > 0 or is_guarded
        is_guarded = end == "||" or (end == "&&" and (is_guarded or words[0] in _TESTS))


def _simple_commands(script: str) -> Iterator[tuple[list[str], str]]:
    """The words of each command, without its redirections, and the operator that ends it."""
    words: list[str] = []
    redirected = False
    for token in _TOKEN.finditer(f"{script}\n"):
        if token["unclosed"]:
            raise BadInput("a shell command has a quote that is never closed", "close it.")
        if token["word"] and not redirected:
            words.append(token[0])
        elif token["end"] and words:
            yield words, token[0]
            words = []
        redirected = bool(token["redirect"])


def _expand(word: str, env: Mapping[str, str]) -> list[str]:
    """The arguments that a word becomes."""
    splits = not re.match(r"\w+=", word)  # An assignment is never split.

    def value(match: re.Match[str]) -> str:
        found = env.get(match["name"] or match["braced"])
        if not found and match["default"] is not None:
            return match["default"].strip("\"'")
        return match[0] if found is None else found

    def in_quotes(match: re.Match[str]) -> str:
        return match[0][1:].strip("\n") if match[0][0] == "\\" else value(match)

    def piece(match: re.Match[str]) -> str:
        text = match[0]
        if match["name"] or match["braced"]:
            return re.sub(r"\s+", _BREAK, value(match)) if splits else value(match)
        if text[0] == '"':
            return re.sub(rf'\\[\\"$`\n]|{_VARIABLE}', in_quotes, text[1:-1])
        if text[0] == "\\":
            return text[1:].strip("\n")
        return text[1:-1] if text[0] == "'" else text

    if word.startswith("~/"):
        word = "${HOME}" + word[1:]
    values = re.sub(f"{_VARIABLE}|{_PIECE}", piece, word, flags=re.DOTALL).split(_BREAK)
    may_be_empty = word[0] in "\"'" and "@" not in word
    return [value for value in values if value or may_be_empty]
