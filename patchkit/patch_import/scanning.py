"""Divide a patch into one part for each file. Every line is a header, in a hunk, or prose.

A line that looks like a change but cannot be read as one is never skipped: it is recorded as a
flaw of the file that it belongs to.
"""

import re
from collections.abc import Callable

from patchkit.diffs import binary
from patchkit.diffs.headers import (
    GIT_FIELD,
    NO_HUNK,
    UNIFIED_HINT,
    git_names,
    header_name,
    require_content,
    take_fields,
    unquote,
)
from patchkit.diffs.hunks import starts_file
from patchkit.diffs.model import EmptyHeader, Flaw, Part, excerpt
from patchkit.errors import BadInput
from patchkit.patch_import import begin_patch, context_format, hunks

_NORMAL_DIFF = re.compile(r"\d+(,\d+)?[acd]\d+(,\d+)?")
_NO_CONTENT = "it is a binary file, and the patch says only that it differs"
_BINARY_HINT = "make the patch again with `git diff --binary`."
# Lines that stand for a change without holding it. The group is the file's name.
_REMARKS = [
    (r"Binary files (?:/dev/null and )?(.+?)(?: and .*)? differ$", _NO_CONTENT),
    (r"Binary file (.+) has changed$", _NO_CONTENT),
    (r"Files (\S+) and \S+ differ$", "the patch says only that the file differs"),
    (r"File (\S+) is an? [a-z ]{4,30} while file ", "it changes from or to a folder or a link"),
    (r"Symbolic links (\S+) and \S+ differ$", "it is a symlink"),
    (r"Property changes on: (.+)", "svn property changes cannot be applied"),
    (r"diff --(?:cc|combined) (.+)", "this is the combined diff of a merge"),
    (r"Submodule (\S+) [0-9a-f]{7,}\.\.", "it is a submodule"),
]
_REMARK = re.compile("|".join(pattern for pattern, _ in _REMARKS))


def scan(lines: list[str]) -> list[Part]:
    return _Scanner(lines).run()


class _Scanner:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.at = 0
        self.parts: list[Part] = []
        self.announced: Part | None = None  # By `Index:`, until its headers come.

    def text(self, ahead: int = 0) -> str:
        at = self.at + ahead
        return self.lines[at].rstrip("\r\n") if at < len(self.lines) else ""

    def run(self) -> list[Part]:
        while self.at < len(self.lines):
            text = self.text()
            if text.startswith("diff --git "):
                self.read(self.git_part)
            elif starts_file(self.lines, self.at) or context_format.starts_file(
                self.lines, self.at
            ):
                self.read(self.plain_part)
            elif text.rstrip() == begin_patch.BEGIN:
                parts, self.at = begin_patch.read_parts(self.lines, self.at)
                self.parts += parts
            else:
                self.prose(text)
                self.at += 1
        return self.parts

    def read(self, reader: Callable[[Part], None]) -> None:
        announced, self.announced = self.announced, None
        part = Part(None, None, self.at + 1)
        try:
            reader(part)
        except Flaw as flaw:
            part.flaw = flaw
        part.last_line = self.at
        if self.is_repeated(part):
            self.announced = announced
            return
        if isinstance(part.flaw, EmptyHeader) and not self.is_complete(part):
            part.flaw = Flaw(NO_HUNK, UNIFIED_HINT)
        names = {_base_name(name) for name in (part.old, part.new) if name}
        if announced and self.parts[-1] is announced and _base_name(announced.name) in names:
            self.parts.pop()
        self.parts.append(part)

    def is_repeated(self, part: Part) -> bool:
        """Whether the part is only a header, and the same lines come again right after it."""
        header = self.lines[part.line - 1 : self.at]
        return (
            not (part.hunks or part.blob) and header == self.lines[self.at : self.at + len(header)]
        )

    def is_complete(self, part: Part) -> bool:
        """Whether `part`, a header with no change below it, is really empty and not damaged.

        Before other text, the change may lie beyond that text. At the end, it may be cut off.
        """
        filled = (at for at in range(self.at, len(self.lines)) if self.lines[at].strip())
        if (at := next(filled, None)) is None:
            return any(other.name == part.name for other in self.parts)
        return (
            self.lines[at].startswith(("diff -", "Index: "))
            or starts_file(self.lines, at)
            or hunks.starts_signature(self.lines, at)
        )

    def git_part(self, part: Part) -> None:
        part.from_git = True
        part.old, part.new = git_names(self.text().removeprefix("diff --git ").rstrip(" "))
        self.at += 1
        fields: dict[str, str] = {}
        while field := GIT_FIELD.fullmatch(self.text()):
            fields[field[1]] = field[2].rstrip(" ")
            self.at += 1
        if self.at < len(self.lines) and starts_file(self.lines, self.at):
            self.restated_names(part, fields)
        take_fields(part, fields)
        if self.text().rstrip() == "GIT binary patch":
            self.at += 1
            part.blob, self.at = binary.read_blob(self.lines, self.at)
        elif self.text().startswith("Binary files "):
            self.at += 1
            if part.new is not None:
                raise Flaw(_NO_CONTENT, _BINARY_HINT)
        else:
            self.read_hunks(part)
            require_content(part, fields)

    def restated_names(self, part: Part, fields: dict[str, str]) -> None:
        (old, _), (new, _) = header_name(self.text()[4:]), header_name(self.text(1)[4:])
        said = {_base_name(name) for name in (part.old, part.new) if name}
        restated = {_base_name(name) for name in (old, new) if name}
        if not restated <= said and not self.text(-1).startswith(("index", "rename", "copy")):
            return  # A part without hunks, and then another file's plain diff.
        self.at += 2
        fields["headers"] = ""
        part.old, part.new = old, new
        if not restated <= said and "rename to" not in fields and "copy to" not in fields:
            raise Flaw("the header is malformed: `diff --git` and `+++` name different files")

    def plain_part(self, part: Part) -> None:
        part.old, old_absent = header_name(self.text()[4:])
        part.new, new_absent = header_name(self.text(1)[4:])
        self.at += 2
        self.read_hunks(part)
        if not part.hunks:
            raise EmptyHeader(NO_HUNK)
        # Reproducible builds date real files at the epoch too, so the hunks must agree.
        if old_absent and part.new and not any(hunk.old for hunk in part.hunks):
            part.old = None
        elif new_absent and part.old and not any(hunk.new for hunk in part.hunks):
            part.new = None

    def read_hunks(self, part: Part) -> None:
        while True:
            gap = 0
            while self.at + gap < len(self.lines) and not self.text(gap).strip():
                gap += 1
            if self.text(gap).startswith("@@"):
                self.at = hunks.read_hunk(self.lines, self.at + gap, part)
            elif self.text(gap).startswith(context_format.HUNK_START) and self.text(
                gap + 1
            ).startswith("*** "):
                self.at = context_format.read_hunk(self.lines, self.at + gap, part)
            else:
                return self.forbid_strays(part)

    def forbid_strays(self, part: Part) -> None:
        """Refuse a `+` or `-` line just past the last hunk, since that change would be lost."""
        counted = not part.hunks or part.hunks[-1].old_at is not None
        prose = False
        for at in range(self.at, len(self.lines)):
            line = self.lines[at]
            if (
                line.startswith(("diff ", "Index: ", "```", "~~~", "*** ", "Property changes"))
                or starts_file(self.lines, at)
                or hunks.starts_signature(self.lines, at)
                or re.fullmatch(r"-{4,}\s*", line)
                or (prose and counted and not line.strip())
            ):
                return
            if line[0] in "+-" or (line.startswith("@@ -") and not prose):
                raise Flaw(
                    f"hunk {len(part.hunks) or 1} is malformed: {excerpt(line)} lies beyond "
                    "the lines that its header counts",
                    "remove that line if it is no part of the patch. Otherwise " + hunks.COUNT_HINT,
                )
            if line[0] != " " and line.strip():
                prose = True
                if at == self.at and not line.startswith("Only in "):
                    part.doubt = f"{excerpt(line)} may be the rest of a line that was wrapped"

    def prose(self, text: str) -> None:
        if text.startswith("Index: ") and self.text(1).startswith("====="):
            if self.text(2) == text:
                return  # It is written twice.
            self.flawed(unquote(text[7:]), "the patch names it, but has no text (binary or empty?)")
            self.announced = self.parts[-1]
        elif only := re.fullmatch(r"Only in (\S+): (.+)", text):
            cause = "an `Only in` line says that it is new or gone, without its content"
            self.flawed(unquote(f"{only[1].rstrip('/')}/{only[2]}"), cause)
        elif remark := _REMARK.match(text[:4096]):
            index = remark.lastindex or 1
            self.flawed(unquote(remark[index]), _REMARKS[index - 1][1])
        elif _NORMAL_DIFF.fullmatch(text) and self.text(1).startswith(("<", ">")):
            cause = "this is the output of plain `diff`, with no context, not a unified diff"
            if self.at and self.text(-1).startswith("diff "):
                self.flawed(unquote(self.text(-1).rpartition(" ")[2]), cause)
            else:
                self.orphan(cause)
        elif re.match(r"@@( -\d|\s*$)|\*{15}$", text) and self.text(1).startswith(
            (" ", "+", "-", "*** ") if text[0] == "@" else "*** "
        ):
            self.orphan("a hunk has no `---` and `+++` header before it: the patch is malformed")
        elif re.match(r"@@ -\d|(---|\+\+\+) [ab]/", text):
            self.orphan(f"the patch is truncated or malformed at {excerpt(text)}")

    def flawed(self, name: str, cause: str) -> None:
        self.announced = None
        hint = _BINARY_HINT if cause == _NO_CONTENT else UNIFIED_HINT
        self.parts.append(Part(name, name, self.at + 1, flaw=Flaw(cause, hint)))

    def orphan(self, cause: str) -> None:
        """Refuse a change that belongs to no file, unless it is the rest of a flawed part."""
        flaw = self.parts[-1].flaw if self.parts else None
        if flaw is None or isinstance(flaw, EmptyHeader):
            after = f" (after the part for {self.parts[-1].name})" if self.parts else ""
            raise BadInput(cause + after, UNIFIED_HINT)


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]
