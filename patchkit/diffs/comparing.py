"""Find the lines that differ between two versions of a file, in close to linear time.

difflib alone is quadratic on files the size of SGLang's largest. Lines that occur once on each
side pin the two together, as in patience diff, and difflib gets only the gaps.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

_SMALL_GAP = 10_000  # Old lines times new lines.
_MAX_DEPTH = 6


class Edit(NamedTuple):
    """`old[start:end]` becomes `new[new_start:new_end]`."""

    start: int
    end: int
    new_start: int
    new_end: int


def compare(old: list[str], new: list[str]) -> list[Edit]:
    return list(_edits(old, new, Edit(0, len(old), 0, len(new)), 0))


def _edits(old: list[str], new: list[str], gap: Edit, depth: int) -> Iterator[Edit]:
    i, i_end, j, j_end = gap
    while i < i_end and j < j_end and old[i] == new[j]:
        i, j = i + 1, j + 1
    while i < i_end and j < j_end and old[i_end - 1] == new[j_end - 1]:
        i_end, j_end = i_end - 1, j_end - 1
    a, b = old[i:i_end], new[j:j_end]
    if not a and not b:
        return
    if a and b and depth < _MAX_DEPTH and (pins := _pins(a, b)):
        x = y = 0
        for pin_x, pin_y in [*pins, (len(a), len(b))]:
            if (x, y) != (pin_x, pin_y):
                yield from _edits(old, new, Edit(i + x, i + pin_x, j + y, j + pin_y), depth + 1)
            x, y = pin_x + 1, pin_y + 1
    elif 1 < len(a) * len(b) <= _SMALL_GAP:
        for kind, x, x_end, y, y_end in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
            if kind != "equal":
                yield Edit(i + x, i + x_end, j + y, j + y_end)
    else:
        yield Edit(i, i_end, j, j_end)


def _pins(a: list[str], b: list[str]) -> list[tuple[int, int]]:
    """The longest ascending chain of lines that occur exactly once on each side."""
    in_a, in_b = Counter(a), Counter(b)
    where = {line: y for y, line in enumerate(b) if in_b[line] == 1 and in_a[line] == 1}
    pairs = [(x, where[line]) for x, line in enumerate(a) if line in where]
    tails: list[int] = []
    tail_index: list[int] = []
    previous: list[int] = []
    for index, (_, y) in enumerate(pairs):
        length = bisect_left(tails, y)
        previous.append(tail_index[length - 1] if length else -1)
        tails[length : length + 1] = [y]
        tail_index[length : length + 1] = [index]
    chain = []
    index = tail_index[-1] if pairs else -1
    while index >= 0:
        chain.append(pairs[index])
        index = previous[index]
    return chain[::-1]
