"""The older format of `diff -c`, whose hunks list the old lines and then the new."""

import re
from collections import deque

from patchkit.diffs.hunks import tidy
from patchkit.diffs.model import Flaw, Part
from patchkit.patch_import import hunks

HUNK_START = "***************"
_RANGE = re.compile(r"(?:\*\*\*|---) (\d{1,9})(?:,(\d{1,9}))? (?:\*\*\*\*|----)\s*", re.ASCII)


def starts_file(lines: list[str], at: int) -> bool:
    heads = ("*** ", "--- ", HUNK_START)
    return at + 2 < len(lines) and all(lines[at + n].startswith(h) for n, h in enumerate(heads))


def read_hunk(lines: list[str], at: int, part: Part) -> int:
    """Add the hunk at `at` to `part`, as a unified one. Returns where it ends."""
    number = len(part.hunks) + 1
    flaw = Flaw(
        f"hunk {number} of this context diff is truncated or malformed",
        "make the patch again as a unified diff (`diff -u`).",
    )
    crlf = lines[at].endswith("\r\n")
    old_start, old_size, old, at = _read_side(lines, at + 1, flaw)
    new_start, new_size, new, at = _read_side(lines, at, flaw)
    if any(line[0] == "!" for line in old) != any(line[0] == "!" for line in new):
        raise flaw
    # A side without changes is left out.
    old = old or deque(line for line in new if line[0] == " ")
    new = new or deque(line for line in old if line[0] == " ")
    if len(old) not in old_size or len(new) not in new_size:
        raise flaw
    body: list[str] = []
    while old or new:
        if old and old[0][0] != " ":
            line = "-" + old.popleft()[1:]
        elif new and new[0][0] != " ":
            line = "+" + new.popleft()[1:]
        elif old and new and old[0] == new.popleft():
            line = old.popleft()
        else:
            raise flaw
        body += [text + "\n" for text in line[:-1].split("\n")]
    part.hunks.append(hunks.from_body(tidy(body, crlf), (old_start, new_start), number))
    return at


def _read_side(
    lines: list[str], at: int, flaw: Flaw
) -> tuple[int, tuple[int, ...], deque[str], int]:
    """The first line's number, the sizes that the range allows, the lines, and their end."""
    span = _RANGE.fullmatch(lines[at]) if at < len(lines) else None
    if not span:
        raise flaw
    start = int(span[1])
    sizes = (int(span[2]) - start + 1,) if span[2] else (0, 1)
    side: deque[str] = deque()
    at += 1
    while at < len(lines):
        line = lines[at]
        if line.startswith("\\ ") and side:
            side[-1] += line
        elif len(side) == sizes[-1]:
            break
        elif line[0] in " +-!" and line[1] == " ":
            side.append(line[0] + line[2:])
        elif line.rstrip("\r\n") in ("", " ", "+", "-", "!") and (side or _goes_on(lines, at)):
            side.append(line if line[0] in " +-!" else " " + line)
        else:
            break
        at += 1
    return start, sizes, side, at


def _goes_on(lines: list[str], at: int) -> bool:
    """Whether a blank line opens a side, rather than follows a side that was left out."""
    ahead = "".join(lines[at : at + 4]).lstrip("\r\n")
    return ahead[:1] in (" ", "+", "-", "!") and not ahead.startswith("--")
