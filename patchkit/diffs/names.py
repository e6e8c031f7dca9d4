"""File names as diff headers spell them."""

from __future__ import annotations

import re
from datetime import datetime

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"')
_ESCAPE = re.compile(rb'\\([0-3][0-7]{2}|[abtnvfr"\\])')
# Where the tab before the label has become spaces.
_LABEL = re.compile(
    r" (\d{4}-\d\d-\d\d \d\d:|[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d \d\d:"
    r"|\((revision \d+|working copy|nonexistent|date \d+)\))"
)
_STAMP = re.compile(r"(19(?:69|70)-\d\d-\d\d \d\d:\d\d:\d\d)(?:\.0+)? ?([+-]\d\d:?\d\d)?$")
_ABSENT = re.compile(r"\(nonexistent\)|\(revision 0\)|Thu Jan [ 0]1 00:00:00 1970( \+0000)?")


def unquote(text: str) -> str:
    """Undo the quotes and C-style escapes that git puts on an unusual name."""
    raw = text.encode(errors="surrogateescape")
    if _QUOTED.fullmatch(text):
        raw = _ESCAPE.sub(lambda found: found[0].decode("unicode_escape").encode("latin-1"), raw)
        raw = raw[1:-1]
    return raw.decode(errors="surrogateescape")


def header_name(text: str) -> tuple[str | None, bool]:
    """Read what follows `---` or `+++`: the name, and whether its label says "no such file"."""
    name, tab, label = text.partition("\t")
    if not tab and (found := _LABEL.search(text)):
        name, label = text[: found.start()], text[found.start() :]
    name = unquote(name if tab else name.strip(" "))
    if name in ("/dev/null", "nul", "NUL"):
        return None, True
    return name, _means_absent(label.strip())


def _means_absent(label: str) -> bool:
    """Whether the label marks a missing file. `diff -N` dates one at the epoch, in local time."""
    if stamp := _STAMP.match(label):
        try:
            return datetime.fromisoformat(stamp[1] + (stamp[2] or "+0000")).timestamp() == 0
        except ValueError:
            return False
    return bool(_ABSENT.fullmatch(label))


def git_names(text: str) -> tuple[str, str]:
    """Split what follows `diff --git`, where names may hold spaces."""
    if quoted := _QUOTED.match(text):
        return unquote(quoted[0]), unquote(text[quoted.end() + 1 :])
    cut = len(text) // 2
    if text.endswith('"') and ' "' in text:
        cut = text.index(' "')
    elif text[cut : cut + 1] != " " or text[2:cut] != text[cut + 3 :]:
        cut = text.index(" b/") if " b/" in text else _middle_space(text)
    return unquote(text[:cut]), unquote(text[cut + 1 :])


def _middle_space(text: str) -> int:
    """The index of the middle space, which divides `a/NAME b/NAME` even if NAME has spaces."""
    spaces = [found.start() for found in re.finditer(" ", text)]
    return spaces[len(spaces) // 2] if spaces else len(text)
