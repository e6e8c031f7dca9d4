"""Write changes as a diff that `git apply` takes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from patchkit.diffs import binary
from patchkit.diffs.comparing import Edit, compare
from patchkit.diffs.model import blob_id, bytes_of, lines_of
from patchkit.diffs.names import quote
from patchkit.files import Changes, File, Files

_CONTEXT = 3
_DEFINITION = re.compile(r"\s*((?:async def|def|class) \w+)", re.ASCII)


def make_diff(
    before: Files,
    changes: Changes,
    *,
    prefix: str = "sglang/",
    renames: Mapping[str, str] | None = None,
) -> bytes:
    """The diff from `before` to `before` with `changes`.

    `renames` maps new paths to old ones. A file that moved unchanged is noticed without it.
    """
    olds = {path: before.get(path) for path in sorted(changes)}
    gone = {path: old for path, old in olds.items() if old and changes[path] is None}
    by_content = {old.data: path for path, old in gone.items() if old.data}
    sources = {}
    for path, old in olds.items():
        if old is None and (new := changes[path]):
            source = (renames or {}).get(path) or by_content.get(new.data, "")
            if gone.pop(source, None):
                sources[path] = source
    moved = set(sources.values())
    lines: list[str] = []
    for path in olds:
        source = sources.get(path, path)
        if path in sources or (path not in moved and olds[path] != changes[path]):
            lines += _part(prefix + source, prefix + path, olds[source], changes[path])
    return bytes_of(lines)


def _mode(file: File) -> str:
    return "100755" if file.executable else "100644"


def _part(source: str, target: str, old: File | None, new: File | None) -> Iterator[str]:
    a, b = quote("a/" + source), quote("b/" + target)
    yield f"diff --git {a} {b}\n"
    kept_mode = ""
    if old and new:
        if old.executable == new.executable:
            kept_mode = " " + _mode(new)
        else:
            yield f"old mode {_mode(old)}\nnew mode {_mode(new)}\n"
        if source != target:
            yield f"rename from {quote(source)}\nrename to {quote(target)}\n"
        if old.data == new.data:
            return
    elif new:
        yield f"new file mode {_mode(new)}\n"
    elif old:
        yield f"deleted file mode {_mode(old)}\n"
    old_data, new_data = (file.data if file else b"" for file in (old, new))
    is_binary = b"\0" in old_data or b"\0" in new_data
    # Git applies a binary patch only under full ids.
    ids = [(blob_id(f.data) if f else "0" * 40)[: 40 if is_binary else 12] for f in (old, new)]
    yield f"index {ids[0]}..{ids[1]}{kept_mode}\n"
    if is_binary:
        yield "GIT binary patch\n"
        yield from binary.write_literal(new_data)
    elif old_data != new_data:
        for sign, name, file in (("---", a, old), ("+++", b, new)):
            # The tab tells GNU patch where a name with spaces ends.
            label = name + "\t" * (" " in name) if file else "/dev/null"
            yield f"{sign} {label}\n"
        yield from _hunks(lines_of(old_data), lines_of(new_data))


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    groups: list[list[Edit]] = []
    for edit in compare(old, new):
        if groups and edit.start - groups[-1][-1].end <= 2 * _CONTEXT:
            groups[-1].append(edit)
        else:
            groups.append([edit])
    heading, searched = "", 0
    for group in groups:
        first, last = group[0], group[-1]
        lead, trail = min(_CONTEXT, first.start), min(_CONTEXT, len(old) - last.end)
        at = first.start - lead
        above = filter(None, map(_DEFINITION.match, reversed(old[searched:at])))
        heading, searched = next((" " + found[1] for found in above), heading), at
        old_range = _range(at, last.end + trail)
        new_range = _range(first.new_start - lead, last.new_end + trail)
        yield f"@@ -{old_range} +{new_range} @@{heading}\n"
        for edit in group:
            yield _marked(" ", old[at : edit.start])
            yield _marked("-", old[edit.start : edit.end])
            yield _marked("+", new[edit.new_start : edit.new_end])
            at = edit.end
        yield _marked(" ", old[at : at + trail])


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(sign: str, lines: list[str]) -> str:
    if not lines:
        return ""
    text = sign + sign.join(lines)
    return text if text.endswith("\n") else text + "\n\\ No newline at end of file\n"
