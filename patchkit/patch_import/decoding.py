"""Read a patch file, however it was saved, and give its commits in the order to apply them."""

import re
from dataclasses import dataclass
from datetime import datetime
from itertools import product

from patchkit.diffs.model import EmptyHeader, Part
from patchkit.errors import BadInput
from patchkit.patch_import import cleaning
from patchkit.patch_import.commits import Commit, message_text, split_commits
from patchkit.patch_import.scanning import scan

_HTML = re.compile(r"<(!doctype html|html|head|body|table|div)\b", re.IGNORECASE)
_LEAD_IN = re.compile(r"^(---\s*$|diff -|Index: |```|~~~)", re.MULTILINE)
_GRAPHED = re.compile(r"\|[ |]* diff --git ")
_HUNK = re.compile(r"^@@ -\d", re.MULTILINE)


@dataclass(frozen=True)
class Patch:
    """A commit, or a whole file that is not divided into commits."""

    parts: list[Part]
    subject: str = ""
    body: str = ""
    notes: tuple[str, ...] = ()

    def places(self) -> set[tuple[str, str]]:
        """The end of a file's name, with each line that is removed there or inserted below."""
        found = set()
        for part in self.parts:
            name = "/".join(part.name.split("/")[-2:])
            for hunk in part.hunks:
                removed = set(hunk.old) - set(hunk.new)
                lines = removed or hunk.old[max(hunk.leading - 1, 0) : hunk.leading] or [""]
                found |= {(name, line.strip()) for line in lines}
            found |= set() if part.hunks else {(name, "")}
        return found


def decode(data: bytes) -> list[Patch]:
    """The patches, oldest first. One without parts is a cover letter or an empty commit."""
    lines, doubt = cleaning.clean(data)
    if not any(line.strip() for line in lines):
        raise BadInput(
            "the patch is empty", "`git diff` leaves out staged changes: try `git diff HEAD`."
        )
    if _HTML.match("".join(lines[:20]).lstrip()):
        raise BadInput(
            "this is a web page (HTML), not a patch",
            "add .diff or .patch to the pull request's address, and download that.",
        )
    if any(map(_GRAPHED.match, lines)):
        raise BadInput(
            "the lines of `git log --graph` run through the patch", "make it again without --graph."
        )
    commits = split_commits(_without_margin(lines))
    pairs = [(commit, _read(commit)) for commit in commits]
    patches = [patch for commit, patch in pairs if patch.parts or commit.subject]
    if not patches:
        raise BadInput(
            "no diff was found: this is not a patch", "make one with `git diff` or `diff -ruN`."
        )
    parts = [part for patch in patches for part in patch.parts]
    for part in parts[-1:] if doubt and "truncated" in doubt else parts:
        part.doubt = part.doubt or doubt
    dates = [commit.date for commit, patch in pairs if patch.parts]
    return patches[::-1] if all(dates) and _newest_first(patches, dates) else patches


def _without_margin(lines: list[str]) -> list[str]:
    """Dedent an input that has no diff or commit at the left edge."""
    starts = ("diff -", "@@", "commit ", "*** ", "From ")
    return lines if any(line.startswith(starts) for line in lines) else cleaning.dedent(lines)


def _read(commit: Commit) -> Patch:
    lines = commit.lines
    parts = scan(lines)
    if not parts and commit.message is None:
        lines = cleaning.dedent(lines)
        parts = scan(lines)
    elif not commit.subject:
        _forbid_indented(lines, parts)
    message, first_line = commit.message, parts[0].line if parts else 1
    last = {part.name: part for part in parts}.values()
    notes = [
        f"{p.name} has a header, but no change" for p in last if isinstance(p.flaw, EmptyHeader)
    ]
    parts = [part for part in parts if not isinstance(part.flaw, EmptyHeader)]
    if message is None:
        if commit.subject and parts and not parts[0].from_git and parts[-1].from_git:
            raise BadInput(
                f"the commit message of {commit.subject!r} seems to quote a diff, "
                "so it is ambiguous what to apply",
                "delete the quoted diff from the message.",
            )
        message = message_text(lines[: first_line - 1], commit.charset)
        message = _LEAD_IN.split(message, maxsplit=1)[0]
    elif _HUNK.search(message):
        notes.append("a diff quoted in the commit message is not applied")
    if commit.file_count is not None and commit.file_count > len(parts):
        if not parts:
            raise BadInput(f"the patch {commit.subject!r} is truncated: it ends at its diffstat")
        notes.append(f"the diffstat counts {commit.file_count} files, but {len(parts)} follow")
    return Patch(parts, commit.subject, message.strip(), tuple(notes))


def _forbid_indented(lines: list[str], parts: list[Part]) -> None:
    """Refuse an indented diff beside an unindented one: it may be only a quotation."""
    done = 0
    for part in [*parts, Part(None, None, len(lines) + 1)]:
        for at in range(done, part.line - 1):
            if cleaning.margin_at(lines, at):
                raise BadInput(
                    f"line {at + 1} starts an indented diff beside one that is not: "
                    "it is ambiguous whether to apply it",
                    "remove its indentation, or delete it.",
                )
        if part.flaw and not isinstance(part.flaw, EmptyHeader):
            return  # There is no telling where it ends.
        done = max(part.line, part.last_line)


def _newest_first(patches: list[Patch], dates: list[str]) -> bool:
    """Whether a `git log -p` lists the newest commit first, going by blob ids or else dates."""
    last: dict[str, tuple[str | None, str | None]] = {}
    first: dict[str, str | None] = {}
    votes = 0
    for patch in patches:
        for name, (old, new) in _states(patch).items():
            if name in last:
                votes += _may_be_same(last[name][0], new) - _may_be_same(last[name][1], old)
            first.setdefault(name, old)
            last[name] = old, new
    if votes:
        return votes > 0
    try:
        times = [datetime.strptime(date, "%a %b %d %H:%M:%S %Y %z") for date in dates]
    except ValueError:
        times = []
    if len(set(times)) > 1 and times in (sorted(times), sorted(times, reverse=True)):
        return times[0] > times[-1]
    if not all(_may_be_same(old, last[name][0]) for name, old in first.items()):
        return False  # Each order starts from other files, so only the right one fits.
    if twice := _changed_twice(patches):
        raise BadInput(
            f"several commits of this log change {twice}, and nothing shows which came first",
            "make it again with `git format-patch --stdout`, which is always oldest first.",
        )
    return len(dates) > 1


def _changed_twice(patches: list[Patch]) -> str | None:
    """A file whose content, or whose mode, depends on the order of the commits."""
    first: dict[tuple[str, str], int] = {}
    for number, patch in enumerate(patches):
        for part in patch.parts:
            kinds = ["content"] * bool(part.old_id or part.hunks or part.move)
            kinds += ["mode"] * bool(part.executable is not None or part.move)
            for name, kind in product(filter(None, _names(part)), kinds):
                if first.setdefault((name, kind), number) != number:
                    return name
    return None


def _names(part: Part) -> list[str | None]:
    """The old and new names without git's `a/` and `b/`, which a rename or copy never has."""
    return [n if part.move or not n else re.sub(r"^\w/", "", n) for n in (part.old, part.new)]


def _states(patch: Patch) -> dict[str, tuple[str | None, str | None]]:
    """Each file's blob id before and after: None if it is absent, "" if the patch gives no id."""
    before: dict[str, str] = {}
    after: dict[str, str] = {}
    for part in patch.parts:
        old, new = _names(part)
        if old:
            before[old] = part.old_id
        if old and part.move == "copy":
            after.setdefault(old, part.old_id)
        if new:
            after[new] = part.new_id
    return {name: (before.get(name), after.get(name)) for name in before | after}


def _may_be_same(a: str | None, b: str | None) -> bool:
    return a is b if a is None or b is None else a.startswith(b) or b.startswith(a)
