"""The `*** Begin Patch` format that coding assistants write."""

import re
from dataclasses import replace

from patchkit.diffs.headers import unquote
from patchkit.diffs.hunks import tidy
from patchkit.diffs.model import Flaw, Part, excerpt
from patchkit.errors import BadInput
from patchkit.patch_import import hunks

BEGIN = "*** Begin Patch"
_FILE = re.compile(r"\*\*\* (Add|Update|Delete) File: (.+)")
_HINT = "ask for a unified diff (`git diff`) instead."


def read_parts(lines: list[str], at: int) -> tuple[list[Part], int]:
    """Read from `*** Begin Patch` at `at` through `*** End Patch`."""
    parts: list[Part] = []
    crlf = lines[at].endswith("\r\n")
    heading = ""
    at += 1
    while at < len(lines):
        text = lines[at].rstrip(" \r\n")
        # A run of blank lines is searched from its first line only.
        end = hunks.bare_end(lines, at) if text or lines[at - 1].strip() else at
        if text == "*** End Patch":
            return parts, at + 1
        if file := _FILE.fullmatch(text):
            name, action = unquote(file[2]), file[1]
            old, new = None if action == "Add" else name, None if action == "Delete" else name
            parts.append(Part(old, new, at + 1, unconditional=new is None))
            heading = ""
        elif parts and text.startswith("*** Move to: "):
            parts[-1].new, parts[-1].move = unquote(text.partition(": ")[2]), "rename"
        elif parts and text.startswith("@@"):
            heading = "" if re.match(r"@@ -\d", text) else text.strip("@ ")
        elif parts and end > at:
            _add_hunk(parts[-1], tidy(lines[at:end], crlf), heading)
            parts[-1].last_line = end
            at = end - 1
        elif parts and text not in ("", "*** End of File"):
            parts[-1].flaw = Flaw(f"`{BEGIN}` has no line such as {excerpt(text)}", _HINT)
        elif not parts and text:
            raise BadInput(f"`{BEGIN}` is not followed by a file, but by {excerpt(text)}", _HINT)
        at += 1
    raise BadInput(f"the patch is truncated: `{BEGIN}` has no `*** End Patch`", _HINT)


def _add_hunk(part: Part, body: list[str], heading: str) -> None:
    try:
        part.hunks.append(
            replace(hunks.from_body(body, None, len(part.hunks) + 1), heading=heading)
        )
    except Flaw as flaw:
        part.flaw = flaw
