"""Undo what shells, editors and web pages do to a patch as a whole."""

import re

from patchkit.diffs import limits
from patchkit.diffs.model import lines_of
from patchkit.errors import BadInput
from patchkit.remote.text import decode

_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"BZh9", b"\x28\xb5\x2f\xfd")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")
_COLOURED_HEADER = re.compile(rb"^[ \t]*+\x1b\[[0-9;]*+m(?:diff |--- |@@ -\d)", re.MULTILINE)
_PLAIN_HUNK = re.compile(rb"^@@ -\d", re.MULTILINE)
_PADDED_HEADER = re.compile(rb"^@@ -\d.* \r?$", re.MULTILINE)
_MARGIN = re.compile(r"([ \t>]++)(?:diff --git |--- \S|\*\*\* \S)")


def clean(data: bytes) -> tuple[list[str], str | None]:
    """Return the patch's lines, each ending in a newline, and why they may be damaged, if so."""
    limits.check_size(len(data))
    if data.startswith(_PACKED):
        raise BadInput("this is a compressed file, not a patch", "unpack it first.")
    doubt = None
    if b"\0" in data[:4]:
        doubt = "saving the patch as UTF-16 may have changed the encoding of its text"
    try:  # UTF-16 and UTF-32 become UTF-8. Any other patch keeps its bytes, minus a BOM.
        data = decode(data, "surrogateescape").encode(errors="surrogateescape")
    except UnicodeDecodeError as error:
        problem = f"the patch is truncated or damaged {error.encoding.upper()}"
        raise BadInput(problem, "save it as UTF-8.") from error
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    limits.check_lines(data.count(b"\n"))
    data = data.replace(b"\n\xef\xbb\xbf", b"\n")  # Files joined with `cat` have a BOM each.
    if b"\x1b" in data and _COLOURED_HEADER.search(data) and not _PLAIN_HUNK.search(data):
        data = _COLOUR.sub(b"", data)
        doubt = "removing the patch's colours may have removed escape codes from its text"
    if padding := _padding(data):
        data = re.sub(rb"(?m)%s(?=\r?$)" % padding, b"", data)
        doubt = "the patch's lines were padded with spaces, and some may have been their own"
    lines = lines_of(data)
    if lines and not lines[-1].endswith("\n"):
        crlf = len(lines) > 1 and lines[-2].endswith("\r\n") and not lines[-1].endswith("\r")
        lines[-1] += "\r\n" if crlf else "\n"
        doubt = doubt or "the patch ends without a newline, so it may be truncated"
    return lines, doubt


def _padding(data: bytes) -> bytes | None:
    """A pattern for the spaces that a terminal or a web page has put after every line."""
    if not _PADDED_HEADER.search(data) or re.search(rb"(?m)^[-+@].*(?<![ \r])\r?\n", data):
        return None
    widths = {len(run) for run in re.findall(rb"(?m)^(?:@@|\+\+\+ ).*[^ \r\n]( +)\r?$", data)}
    return b" {%d}" % min(widths) if len(widths) == 1 and min(widths) < 9 else b"(?<! ) ++"


def margin_at(lines: list[str], at: int) -> str | None:
    """The indentation or `> ` quoting of a diff that starts at this line."""
    found = _MARGIN.match(lines[at])
    if not found or at + 1 == len(lines):
        return None
    follows = ("+++ ", "--- ", "*** ", "index ", "new ", "old ", "deleted ", "similarity ")
    return found[1] if lines[at + 1].startswith(tuple(found[1] + f for f in follows)) else None


def dedent(lines: list[str]) -> list[str]:
    """Take the margin off diffs that are indented or quoted. Every line keeps its number."""
    result = list(lines)
    floor = at = 0
    while at < len(lines):
        margin = margin_at(lines, at)
        if margin is None:
            at += 1
            continue
        while at > floor and _in_margin(lines[at - 1], margin):
            at -= 1
        while at < len(lines) and _in_margin(line := lines[at], margin):
            inside = line.startswith(margin)
            result[at] = line[len(margin) :] if inside else line.lstrip(" \t>")
            at += 1
        if at < len(lines) and not lines[at - 1].strip() and lines[at][0] in "+-":
            # A list that follows the block is prose, as it would be after a fence.
            result[at] = "```\n"
        floor = at
    return result


def _in_margin(line: str, margin: str) -> bool:
    return line.startswith(margin) or line.rstrip(" \t\r\n") in ("", margin.rstrip())
