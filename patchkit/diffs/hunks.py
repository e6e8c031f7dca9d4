"""Clean up a unified hunk and have unidiff parse it.

unidiff gets one hunk at a time. Given a whole patch, it gives up on all files for a fault in one
that is outside the package, and it skips changed lines that lie beyond a hunk's counts.
"""

from __future__ import annotations

import re

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk as ParsedHunk
from unidiff.patch import PatchSet

from patchkit.diffs.model import Flaw, Hunk, Part, excerpt

_NUMBERED = re.compile(r"@@ -\d{1,9}(,\d{1,9})? \+\d{1,9}(,\d{1,9})? @@", re.ASCII)
_BODY = ("+", "-", " ", "\\ ", "\n", "\r\n")
_NO_NEWLINE = "\\ No newline at end of file\n"
_CONTEXT_LINES = 3
COUNT_HINT = (
    "correct the counts in the hunk's `@@` header, or replace that header with a bare `@@`, "
    "and patchkit will count the lines."
)


def starts_file(lines: list[str], at: int) -> bool:
    """Whether line `at` is a `---` header with a `+++` header below it."""
    return lines[at].startswith("--- ") and at + 1 < len(lines) and lines[at + 1].startswith("+++ ")


def starts_signature(lines: list[str], at: int) -> bool:
    """Whether line `at` is a mail's `-- ` signature, and not a hunk removing the line `- `."""
    following = lines[at + 1] if at + 1 < len(lines) else "\n"
    return lines[at].rstrip() == "--" and following[0] not in "+- @\\"


def read_hunk(lines: list[str], at: int, part: Part) -> int:
    """Add the hunk whose header is at `at` to `part`. Returns where it ends."""
    header, number, start = lines[at], len(part.hunks) + 1, at + 1
    crlf = header.endswith("\r\n")  # Then a CR was added to every line. The file's own CRs stay.
    if not _NUMBERED.match(header):
        if re.match(r"@@+ *-\d", header):
            raise Flaw(f"hunk {number} has a malformed header: {excerpt(header)}")
        end = bare_end(lines, start)
        part.hunks.append(from_body(tidy(lines[start:end], crlf), None, number))
        return end
    limit = next((n for n in range(start, len(lines)) if not lines[n].startswith(_BODY)), None)
    body = tidy(lines[start:limit], crlf)
    present = len(body)
    if limit is None:
        # Editors and hooks strip blank lines from the end of a file. The tree must then have them.
        body += [" \r\n" if "".join(body[-1:]).endswith("\r\n") else " \n"] * _CONTEXT_LINES
    try:
        parsed = _parse(header, body)
    except UnidiffParseError:
        if limit is None:
            raise Flaw(
                f"hunk {number} is truncated or malformed: it does not have the lines that its "
                "header counts",
                "copy the whole patch again. If nothing is missing, " + COUNT_HINT,
            ) from None
        raise Flaw(
            f"hunk {number} is incomplete or malformed: the lines before {excerpt(lines[limit])} "
            "do not match the counts in its header",
            "if lines were wrapped or lost, fetch the patch as a file. Otherwise " + COUNT_HINT,
        ) from None
    if len(parsed) > present:
        part.doubt = "the patch ends before its last hunk does, so it may be truncated"
    end = start + min(len(parsed), present)
    # Counts that are one too large take the next file's header for a change. A real change there
    # would have context after it, as it has before.
    swallowed = end - at > 3 and lines[start][0] not in "+-" and starts_file(lines, end - 2)
    if swallowed and "".join(lines[end : end + 1]).startswith("@@"):
        raise Flaw(f"hunk {number} is malformed: its counts are too large", COUNT_HINT)
    part.hunks.append(_hunk(parsed, number, numbered=True))
    return end


def bare_end(lines: list[str], start: int) -> int:
    """Where a hunk without counts ends: after the last line that can belong to a hunk."""
    end = start
    for at in range(start, len(lines)):
        if lines[at] in ("\n", "\r\n"):
            continue
        if not lines[at].startswith(_BODY) or starts_signature(lines, at):
            break
        if starts_file(lines, at) and "".join(lines[at + 2 : at + 3]).startswith("@@"):
            break
        end = at + 1
    return end


def tidy(body: list[str], crlf: bool) -> list[str]:
    """Take off added CRs, give blank context its space back, and put the `\\` line in English."""
    if crlf:
        body = [line[:-2] + "\n" if line.endswith("\r\n") else line for line in body]
    return [
        line if line[0] in "+- " else _NO_NEWLINE if line[0] == "\\" else " " + line
        for line in body
    ]


def from_body(body: list[str], starts: tuple[int, int] | None, number: int) -> Hunk:
    """A hunk of a format whose header has no counts. `starts` are its line numbers, if any."""
    (old_at, new_at), signs = starts or (0, 0), [line[0] for line in body]
    old, new = (signs.count(" ") + signs.count(sign) for sign in "-+")
    parsed = _parse(f"@@ -{old_at},{old} +{new_at},{new} @@\n", body)
    return _hunk(parsed, number, numbered=starts is not None)


def _parse(header: str, body: list[str]) -> ParsedHunk:
    """Parse as many lines of `body` as the header counts. `scanning` reads the real file names."""
    return PatchSet(["--- a\n", "+++ b\n", header, *body])[0][0]


def _hunk(parsed: ParsedHunk, number: int, *, numbered: bool) -> Hunk:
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
