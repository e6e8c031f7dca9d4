"""Read a TOML file that a person wrote, and name the file and the key of each mistake."""

from __future__ import annotations

import difflib
import re
import reprlib
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from patchkit.errors import BadInput
from patchkit.remote.redact import is_secret, redact
from patchkit.remote.text import decode, plain_lines

MAX_BYTES = 4 << 20
_KINDS = {str: "a string", int: "a whole number", bool: "true or false", dict: "a table"}
# What text picks up on its way through a chat or a web page.
_PASTED = (
    ("^```", "remove the Markdown fence around the text."),
    ("[\xa0\u200b\u3000]", "the line has a non-breaking or invisible space; type a plain one."),
    ("[\u2018\u2019\u201c\u201d]", "the line has curly quotes; type straight ones."),
)
T = TypeVar("T")


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The file's text, with plain newlines."""
    try:
        with path.open("rb") as stream:
            data = stream.read(limit + 1)
        if len(data) > limit:
            raise BadInput(f"{path} is over the limit of {limit >> 20} MiB", "shorten it.")
        text = decode(data)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}", "check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}:{line}: the encoding is not UTF-8", "save it as UTF-8.") from error
    return plain_lines(text)


def load(path: Path) -> Table:
    text = read_text(path)
    try:
        return Table(path, "", tomllib.loads(text))
    except (ValueError, RecursionError) as error:  # Also an endless number, or endless nesting.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1][:200] if place else ""
        hint = next((hint for marks, hint in _PASTED if re.search(marks, line)), "correct it.")
        # In a line that does not parse, nothing says where a secret's value ends.
        is_safe = line.isprintable() and not any(map(is_secret, re.findall(r"[\w-]+", line)))
        shown = f"\n  {redact(line)}" if line and is_safe else ""
        raise BadInput(f"{path} is not valid TOML: {error}{shown}", hint) from error


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.5)
    return by_lower[matches[0]] if matches else None


@dataclass(frozen=True)
class Table:
    """One table of a file. `where` is its dotted name, and empty at the top."""

    path: Path
    where: str
    values: dict[str, Any]

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, key: str, problem: str, hint: str) -> BadInput:
        return BadInput(f"{self.path}: `{self._name(key)}` {problem}", hint)

    def allow(self, *keys: str) -> Table:
        """Refuse every other key."""
        for key in self.values:
            if key not in keys:
                close = nearest(key, keys)
                guess = f"; did you mean `{close}`?" if close else ""
                hint = f"the keys here are {', '.join(keys)}."
                raise self.error(key, f"is not a known key{guess}", hint)
        return self

    def check_format(self, newest: int) -> int:
        """The file's `format`, which is 1 where it is left out."""
        found = self.optional("format", int)
        if found is not None and not 1 <= found <= newest:
            problem = f"is {found}, and this patchkit reads formats up to {newest}"
            raise self.error("format", problem, "upgrade patchkit, or correct the number.")
        return found or 1

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            wanted = _KINDS.get(kind, f"a {kind.__name__}")
            raise self.error(
                key, f"must be {wanted}, not {reprlib.repr(value)}", "correct the value."
            )
        if isinstance(value, str) and not value.strip():
            raise self.error(key, "is empty", "give it a value, or leave the key out.")
        return value

    def required(self, key: str, kind: type[T]) -> T:
        value = self.optional(key, kind)
        if value is None:
            raise self.error(key, "is missing", f"add `{key} = ...` there.")
        return value

    def strings(self, key: str) -> tuple[str, ...]:
        values = self.values.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self.error(key, "must be a list of strings", f'write it as {key} = ["..."].')
        return tuple(values)

    def table(self, key: str) -> Table:
        """The table under `key`, empty if there is none."""
        return Table(self.path, self._name(key), self.optional(key, dict) or {})

    def tables(self, key: str) -> list[Table]:
        """The `[[key]]` tables, numbered from 1 in messages."""
        values = self.values.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise self.error(key, "must be a list of tables", f"start each with [[{key}]].")
        name = self._name(key)
        return [Table(self.path, f"{name}[{n}]", value) for n, value in enumerate(values, 1)]

    def _name(self, key: str) -> str:
        return f"{self.where}.{key}" if self.where else key
