"""Have unidiff parse a unified hunk.

unidiff gets one hunk at a time. Given a whole patch, it gives up on all files for a fault in one
that is outside the package, and it skips changed lines that lie beyond a hunk's counts.
"""

import re

from unidiff.patch import Hunk as ParsedHunk
from unidiff.patch import PatchSet

from patchkit.diffs.model import Flaw, Hunk

NUMBERED = re.compile(r"@@ -\d{1,9}(,\d{1,9})? \+\d{1,9}(,\d{1,9})? @@", re.ASCII)
BODY = ("+", "-", " ", "\\ ", "\n", "\r\n")
_NO_NEWLINE = "\\ No newline at end of file\n"


def starts_file(lines: list[str], at: int) -> bool:
    """Whether line `at` is a `---` header with a `+++` header below it."""
    return lines[at].startswith("--- ") and at + 1 < len(lines) and lines[at + 1].startswith("+++ ")


def tidy(body: list[str], crlf: bool) -> list[str]:
    """Take off added CRs, give blank context its space back, and put the `\\` line in English."""
    if crlf:
        body = [line[:-2] + "\n" if line.endswith("\r\n") else line for line in body]
    return [
        line if line[0] in "+- " else _NO_NEWLINE if line[0] == "\\" else " " + line
        for line in body
    ]


def parse(header: str, body: list[str]) -> ParsedHunk:
    """Parse as many lines of `body` as the header counts. The caller reads the real file names."""
    return PatchSet(["--- a\n", "+++ b\n", header, *body])[0][0]


def as_hunk(parsed: ParsedHunk, number: int, *, numbered: bool) -> Hunk:
    signs = "".join(line.line_type for line in parsed)
    if not signs or re.search(r"^\\|\\\\|[- ]\\.*[- ]|[+ ]\\.*[+ ]", signs):
        raise Flaw(f"hunk {number} is malformed: it is empty, or goes on past the end of the file")
    for marker in re.finditer(r"\\", signs):
        last = parsed[marker.start() - 1]
        last.value = last.value[:-1]
        if not last.value:
            raise Flaw(f"hunk {number} is malformed: an empty line is marked as having no newline")
    old = [line.value for line in parsed.source_lines()]
    new = [line.value for line in parsed.target_lines()]
    # The header counts from 1, and names an empty side by the line before it.
    old_at = max(parsed.source_start - bool(old), 0) if numbered else None
    new_at = max(parsed.target_start - bool(new), 0) if numbered else None
    signs = signs.replace("\\", "")
    leading, trailing = len(signs) - len(signs.lstrip(" ")), len(signs) - len(signs.rstrip(" "))
    return Hunk(old, new, old_at, new_at, leading, trailing)
