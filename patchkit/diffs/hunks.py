"""Find where a unified hunk ends, tidy it, and have unidiff parse it."""

from __future__ import annotations

import re

from unidiff.patch import PatchSet

from patchkit.diffs.model import Flaw, Hunk, Part, excerpt

_NUMBERED = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@", re.ASCII)
_NO_NEWLINE = "\\ No newline at end of file\n"
_CONTEXT_LINES = 3
COUNT_HINT = (
    "correct the counts in the hunk's `@@` header, or replace that header with a bare `@@`, "
    "which has its lines counted for it."
)


def starts_file(lines: list[str], at: int) -> bool:
    """Whether `---` and `+++` headers stand here."""
    return lines[at].startswith("--- ") and at + 1 < len(lines) and lines[at + 1].startswith("+++ ")


def starts_signature(lines: list[str], at: int) -> bool:
    """`-- ` ends a mail, unless it removes the line `- ` and the hunk goes on."""
    following = lines[at + 1] if at + 1 < len(lines) else "\n"
    return lines[at].rstrip() == "--" and following[0] not in "+- @\\"


def read_hunk(lines: list[str], at: int, part: Part) -> int:
    """Add the hunk whose header is at `at` to `part`. Returns where it ends."""
    # A CR on the header means that one was added to every line. The file's own stay.
    carriage = lines[at].endswith("\r\n")
    numbers = _NUMBERED.match(lines[at])
    if numbers:
        old_count, new_count = int(numbers[2] or 1), int(numbers[4] or 1)
        end, lost = _counted_end(lines, at + 1, old_count, new_count, len(part.hunks) + 1)
    elif re.match(r"@@+ *-\d", lines[at]):
        raise Flaw(f"hunk {len(part.hunks) + 1} has a malformed header: {excerpt(lines[at])}")
    else:
        end, lost = bare_end(lines, at + 1), 0
    # Counts that are one too large take the next file's header for a change. A real change there
    # would have context after it, as it has before.
    swallowed = end - at > 3 and lines[at + 1][0] not in "+-" and starts_file(lines, end - 2)
    if swallowed and "".join(lines[end : end + 1]).startswith("@@"):
        raise Flaw(f"hunk {len(part.hunks) + 1} is malformed: its counts are too large", COUNT_HINT)
    body = tidy(lines[at + 1 : end], carriage)
    if lost:
        # Editors and hooks strip blank lines from the end of a file. The tree must bear this out.
        part.doubt = "the patch ends before its last hunk does, so it may be truncated"
        crlf = any(line.endswith("\r\n") for line in body[-1:])
        body += [" \r\n" if crlf else " \n"] * lost
    starts = (int(numbers[1]), int(numbers[3])) if numbers else None
    part.hunks.append(parse(body, starts, len(part.hunks) + 1))
    return end


def _counted_end(lines: list[str], at: int, old: int, new: int, number: int) -> tuple[int, int]:
    """Where the counts run out, and how many lines of context are missing at the very end."""
    while old > 0 or new > 0:
        if at == len(lines):
            if old == new <= _CONTEXT_LINES:
                return at, old
            raise Flaw(
                f"hunk {number} is truncated: the patch ends before the count in its header",
                "copy the whole patch again. If nothing is missing, " + COUNT_HINT,
            )
        kind = lines[at][0]
        if kind == "+":
            new -= 1
        elif kind == "-":
            old -= 1
        elif kind == " " or lines[at] in ("\n", "\r\n"):
            old -= 1
            new -= 1
        elif kind != "\\":
            raise Flaw(
                f"hunk {number} is incomplete or malformed: its header counts more lines, "
                f"but it ends at {excerpt(lines[at])}",
                "if lines were wrapped or lost, fetch the patch as a file. Otherwise " + COUNT_HINT,
            )
        if old < 0 or new < 0:
            raise Flaw(f"hunk {number} is malformed: its header's counts are wrong", COUNT_HINT)
        at += 1
    return at + (at < len(lines) and lines[at].startswith("\\ ")), 0


def bare_end(lines: list[str], start: int) -> int:
    """Without counts, a hunk runs to the last line that can belong to one."""
    end = start
    for at in range(start, len(lines)):
        if lines[at] in ("\n", "\r\n"):
            continue
        if lines[at][0] not in "+- \\" or starts_signature(lines, at):
            break
        if starts_file(lines, at) and "".join(lines[at + 2 : at + 3]).startswith("@@"):
            break
        end = at + 1
    return end


def tidy(body: list[str], carriage: bool) -> list[str]:
    """Take off added CRs, give blank context its space back, and untranslate the `\\` line."""
    if carriage:
        body = [line[:-2] + "\n" if line.endswith("\r\n") else line for line in body]
    return [
        line if line[0] in "+- " else _NO_NEWLINE if line[0] == "\\" else " " + line
        for line in body
    ]


def parse(body: list[str], starts: tuple[int, int] | None, number: int) -> Hunk:
    kinds = "".join(line[0] for line in body)
    if not kinds or kinds[0] == "\\" or re.search(r"\\\\|[- ]\\.*[- ]|[+ ]\\.*[+ ]", kinds):
        raise Flaw(f"hunk {number} is malformed: it is empty, or goes on past the end of the file")
    kinds = kinds.replace("\\", "")
    counts = len(kinds) - kinds.count("+"), len(kinds) - kinds.count("-")
    header = ["--- a\n", "+++ b\n", f"@@ -1,{counts[0]} +1,{counts[1]} @@\n"]
    old: list[str] = []
    new: list[str] = []
    sides = {" ": (old, new), "-": (old,), "+": (new,)}
    last = " "
    for line in PatchSet(header + body)[0][0]:
        if line.line_type == "\\":
            for side in sides[last]:
                side[-1] = side[-1][:-1]
        else:
            last = line.line_type
            for side in sides[last]:
                side.append(line.value)
    if "" in old[-1:] + new[-1:]:
        raise Flaw(f"hunk {number} is malformed: an empty line is marked as having no newline")
    old_at = new_at = None
    if starts:
        # An empty side names the line before it.
        old_at, new_at = max(starts[0] - bool(old), 0), max(starts[1] - bool(new), 0)
    leading, trailing = len(kinds) - len(kinds.lstrip(" ")), len(kinds) - len(kinds.rstrip(" "))
    return Hunk(old, new, old_at, new_at, leading, trailing)
