"""Read a unified hunk that was trimmed, pasted or written by hand."""

import re

from unidiff.errors import UnidiffParseError

from patchkit.diffs.hunks import BODY, NUMBERED, as_hunk, parse, starts_file, tidy
from patchkit.diffs.model import Flaw, Hunk, Part, excerpt

_CONTEXT_LINES = 3
COUNT_HINT = (
    "correct the counts in the hunk's `@@` header, or replace that header with a bare `@@`, "
    "and patchkit will count the lines."
)


def starts_signature(lines: list[str], at: int) -> bool:
    """Whether line `at` is a mail's `-- ` signature, and not a hunk removing the line `- `."""
    following = lines[at + 1] if at + 1 < len(lines) else "\n"
    return lines[at].rstrip() == "--" and following[0] not in "+- @\\"


def read_hunk(lines: list[str], at: int, part: Part) -> int:
    """Add the hunk whose header is at `at` to `part`. Returns where it ends."""
    header, number, start = lines[at], len(part.hunks) + 1, at + 1
    crlf = header.endswith("\r\n")  # Then a CR was added to every line. The file's own CRs stay.
    if not NUMBERED.match(header):
        if re.match(r"@@+ *-\d", header):
            raise Flaw(f"hunk {number} has a malformed header: {excerpt(header)}")
        end = bare_end(lines, start)
        part.hunks.append(from_body(tidy(lines[start:end], crlf), None, number))
        return end
    limit = next((n for n in range(start, len(lines)) if not lines[n].startswith(BODY)), None)
    body = tidy(lines[start:limit], crlf)
    present = len(body)
    if limit is None:
        # Editors and hooks strip blank lines from the end of a file. The tree must then have them.
        body += [" \r\n" if "".join(body[-1:]).endswith("\r\n") else " \n"] * _CONTEXT_LINES
    try:
        parsed = parse(header, body)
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
    part.hunks.append(as_hunk(parsed, number, numbered=True))
    return end


def bare_end(lines: list[str], start: int) -> int:
    """Where a hunk without counts ends: after the last line that can belong to a hunk."""
    end = start
    for at in range(start, len(lines)):
        if lines[at] in ("\n", "\r\n"):
            continue
        if not lines[at].startswith(BODY) or starts_signature(lines, at):
            break
        if starts_file(lines, at) and "".join(lines[at + 2 : at + 3]).startswith("@@"):
            break
        end = at + 1
    return end


def from_body(body: list[str], starts: tuple[int, int] | None, number: int) -> Hunk:
    """A hunk of a format whose header has no counts. `starts` are its line numbers, if any."""
    (old_at, new_at), signs = starts or (0, 0), [line[0] for line in body]
    old, new = (signs.count(" ") + signs.count(sign) for sign in "-+")
    parsed = parse(f"@@ -{old_at},{old} +{new_at},{new} @@\n", body)
    return as_hunk(parsed, number, numbered=starts is not None)
