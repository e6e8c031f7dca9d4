"""Find the one place for each hunk in a file, or say why there is none."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from patchkit.diffs.model import AlreadyApplied, Hunk, excerpt
from patchkit.errors import DoesNotFit

_REMAKE = "make the patch again on this release, with more context (`git diff -U10`)."


def place(hunks: list[Hunk], lines: list[str], same_file: bool | None) -> list[int]:
    """Where each hunk starts in `lines`.

    `same_file` says whether this is the file that the patch was made from; None if unknown.
    """
    stated = _as_stated(hunks, lines)
    if stated is not None and same_file:
        return stated
    text = _Text(lines)
    try:
        starts = stated if stated is not None else _search(hunks, text)
        for index, hunk in enumerate(hunks):
            _check_not_there(index, hunks, starts, text)
            unmoved = stated is not None and (same_file is None or any(h.old for h in hunks))
            if not hunk.old and lines and not unmoved:
                raise DoesNotFit(
                    f"hunk {index + 1} inserts lines without context, "
                    "and the file's lines are not where the patch has them",
                    _REMAKE,
                )
    except DoesNotFit:
        if _is_there(hunks, text):
            raise AlreadyApplied("the change is there already") from None
        raise
    return starts


class _Text:
    """Searches for runs of lines with `str.find`, which takes linear time."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        ended = [_ended(line) for line in lines]
        self.text = "".join(["\n", *ended])
        self.offsets = [0, *accumulate(map(len, ended))]

    def find(self, run: list[str], start: int, end: int | None = None) -> int | None:
        """The first match that lies within lines `start` to `end`."""
        end = len(self.lines) if end is None else min(end, len(self.lines))
        if start > end:
            return None
        needle = "".join(["\n", *map(_ended, run)])
        found = self.text.find(needle, self.offsets[max(start, 0)], self.offsets[end] + 1)
        return None if found < 0 else bisect_left(self.offsets, found)


def _ended(line: str) -> str:
    return line if line.endswith("\n") else line + "\0(no newline)\n"


def _anchor(hunk: Hunk, size: int) -> int | None:
    """Where the hunk must start, if it has context on one side only.

    Such a hunk belongs at the start or the end of the file.
    """
    if hunk.old_at is None:
        return None
    if (hunk.leading and not hunk.trailing) or (hunk.new and not hunk.new[-1].endswith("\n")):
        return size - len(hunk.old)
    return 0 if hunk.trailing and not hunk.leading and not hunk.old_at else None


def _fits(hunk: Hunk, lines: list[str], at: int) -> bool:
    return (
        0 <= at <= len(lines)
        and lines[at : at + len(hunk.old)] == hunk.old
        and _anchor(hunk, len(lines)) in (None, at)
    )


def _as_stated(hunks: list[Hunk], lines: list[str]) -> list[int] | None:
    starts, end = [], 0
    for hunk in hunks:
        at = hunk.old_at if lines else 0
        if at is None or at < end or not _fits(hunk, lines, at):
            return None
        starts.append(at)
        end = at + len(hunk.old)
    return starts


def _search(hunks: list[Hunk], text: _Text) -> list[int]:
    """Place the hunks as early and as late as they can go. If both agree, the place is unique."""
    size = len(text.lines)
    fixed = {i: at for i, hunk in enumerate(hunks) if (at := _anchor(hunk, size)) is not None}
    backwards = _Text(text.lines[::-1])
    first, last = _earliest(hunks, text, fixed), _latest(hunks, backwards, fixed)
    if first != last:
        fixed |= _trusted_lines(hunks, text.lines, first, last)
        first, last = _earliest(hunks, text, fixed), _latest(hunks, backwards, fixed)
    for index, hunk in enumerate(hunks):
        if first[index] != last[index] and hunk.old:
            raise DoesNotFit(
                f"hunk {index + 1} is ambiguous: it matches in more than one place (lines "
                f"{first[index] + 1} and {last[index] + 1}), and its line number does not decide",
                _REMAKE,
            )
    return first


def _earliest(hunks: list[Hunk], text: _Text, fixed: dict[int, int]) -> list[int]:
    starts, end = [], 0
    for index, hunk in enumerate(hunks):
        if hunk.heading:
            offset = text.text.find(hunk.heading)
            if offset < 0:
                raise DoesNotFit(f"hunk {index + 1} does not match: no {excerpt(hunk.heading)}")
            end = max(end, bisect_left(text.offsets, offset) - 1)
        at = fixed[index] if index in fixed else text.find(hunk.old, end)
        if at is None or at < end or not _fits(hunk, text.lines, at):
            raise DoesNotFit(f"hunk {index + 1} does not match: {_why_not(hunk, text)}")
        starts.append(at)
        end = at + len(hunk.old)
    return starts


def _latest(hunks: list[Hunk], backwards: _Text, fixed: dict[int, int]) -> list[int]:
    size = len(backwards.lines)
    starts, start = [], size
    for index, hunk in reversed(list(enumerate(hunks))):
        if index in fixed:
            start = fixed[index]
        else:
            start = size - len(hunk.old) - (backwards.find(hunk.old[::-1], size - start) or 0)
        starts.append(start)
    return starts[::-1]


def _trusted_lines(
    hunks: list[Hunk], lines: list[str], first: list[int], last: list[int]
) -> dict[int, int]:
    """Let a hunk's line number pick among its matches, unless a neighbour's offset disagrees."""
    settled = [
        (index, first[index] - hunk.old_at)
        for index, hunk in enumerate(hunks)
        if first[index] == last[index] and hunk.old_at is not None
    ]
    trusted = {}
    for index, hunk in enumerate(hunks):
        at = hunk.old_at
        if at is None or not first[index] <= at <= last[index] or not _fits(hunk, lines, at):
            continue
        near = bisect_left(settled, index, key=lambda pair: pair[0])
        offsets = [offset for _, offset in settled[max(near - 1, 0) : near + 1]]
        if not any(offset and _fits(hunk, lines, at + offset) for offset in offsets):
            trusted[index] = at
    return trusted


def _check_not_there(index: int, hunks: list[Hunk], starts: list[int], text: _Text) -> None:
    """Refuse a hunk that is already applied, yet still matches its own context or similar code."""
    hunk, at = hunks[index], starts[index]
    grows = len(hunk.new) > len(hunk.old)
    there = at if grows and text.lines[at : at + len(hunk.new)] == hunk.new else None
    if there is None and hunk.old_at not in (None, at) and hunk.leading + hunk.trailing:
        distance = abs(at - (hunk.old_at or 0))
        low = starts[index - 1] + len(hunks[index - 1].old) if index else 0
        high = starts[index + 1] if index + 1 < len(hunks) else len(text.lines)
        if at > (hunk.old_at or 0):
            low, high = max(low, at - 2 * distance + 1), at - 1 + min(len(hunk.new), len(hunk.old))
        else:
            low, high = at + len(hunk.old), min(high, at + 2 * distance - 1 + len(hunk.new))
        there = text.find(hunk.new, low, high)
    if there is not None and hunk.old != hunk.new:
        raise DoesNotFit(f"hunk {index + 1} seems to be there already, at line {there + 1}")


def _is_there(hunks: list[Hunk], text: _Text) -> bool:
    """Whether the reverse of every hunk fits. Lines deleted without context leave no trace."""
    undo = [hunk.reversed() for hunk in hunks]
    if not any(hunk.old for hunk in undo):
        return not text.lines
    if _as_stated(undo, text.lines) is not None:
        return True
    try:
        _search(undo, text)
    except DoesNotFit:
        return False
    return all(hunk.leading + hunk.trailing for hunk in undo)


def _why_not(hunk: Hunk, text: _Text) -> str:
    lines = text.lines
    if (at := text.find(hunk.old, 0)) is not None:
        if _anchor(hunk, len(lines)) not in (None, at):
            return f"its context is at line {at + 1}, but it needs the file to begin or end there"
        return f"its context is at line {at + 1}, out of order with the other hunks"
    if hunk.leading + hunk.trailing and (at := text.find(hunk.new, 0)) is not None:
        return f"it is there already, at line {at + 1}"
    # Each of the hunk's lines votes for the start that it implies.
    rank = {line.strip(): n for n, line in enumerate(hunk.old) if line.strip()}
    votes = Counter(n - rank[key] for n, line in enumerate(lines) if (key := line.strip()) in rank)
    if not votes:
        return "none of its context is in the file"
    start = min(votes, key=lambda at: (-votes[at], abs(at - (hunk.old_at or 0))))
    for at, wanted in enumerate(hunk.old, start):
        if not 0 <= at < len(lines):
            break
        if lines[at] != wanted:
            kind = "context"
            if lines[at].split() == wanted.split():
                same = lines[at].rstrip("\r\n") == wanted.rstrip("\r\n")
                kind = "line ending (CRLF, LF or none)" if same else "white space"
            return (
                f"the {kind} differs at line {at + 1}, the nearest place\n"
                f"  the patch has {excerpt(wanted)}\n  the file has  {excerpt(lines[at])}"
            )
    return "its context runs past the edge of the file"
