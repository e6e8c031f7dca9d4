"""The lines above a file's hunks: its names, and what git says of its mode, moves and ids."""

import re
from datetime import datetime

from patchkit.diffs.model import EmptyHeader, Flaw, Part, has_id

NO_HUNK = "the patch is truncated or incomplete: no hunk follows the file's header"
UNIFIED_HINT = "make the patch again with `git diff` or `diff -ruN`."
GIT_FIELD = re.compile(
    r"(old mode|new mode|new file mode|deleted file mode|index|(?:dis)?similarity index"
    r"|(?:rename|copy) (?:from|to)) (.*)"
)
_IDS = re.compile(r"([0-9a-f]{4,64})\.\.([0-9a-f]{4,64})(?: (\d+))?")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"')
_ESCAPE = re.compile(rb'\\([0-3][0-7]{2}|[abtnvfr"\\])')
# Where the tab before the label has become spaces.
_LABEL = re.compile(
    r" (\d{4}-\d\d-\d\d \d\d:|[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d \d\d:"
    r"|\((revision \d+|working copy|nonexistent|date \d+)\))"
)
_STAMP = re.compile(r"(19(?:69|70)-\d\d-\d\d \d\d:\d\d:\d\d)(?:\.0+)? ?([+-]\d\d:?\d\d)?$")
_ABSENT = re.compile(r"\(nonexistent\)|\(revision 0\)|Thu Jan [ 0]1 00:00:00 1970( \+0000)?")


def unquote(text: str) -> str:
    """Undo the quotes and C-style escapes that git puts on an unusual name."""
    raw = text.encode(errors="surrogateescape")
    if _QUOTED.fullmatch(text):
        raw = _ESCAPE.sub(lambda found: found[0].decode("unicode_escape").encode("latin-1"), raw)
        raw = raw[1:-1]
    return raw.decode(errors="surrogateescape")


def header_name(text: str) -> tuple[str | None, bool]:
    """Read what follows `---` or `+++`: the name, and whether its label says "no such file"."""
    name, tab, label = text.partition("\t")
    if not tab and (found := _LABEL.search(text)):
        name, label = text[: found.start()], text[found.start() :]
    name = unquote(name if tab else name.strip(" "))
    if name in ("/dev/null", "nul", "NUL"):
        return None, True
    return name, _means_absent(label.strip())


def _means_absent(label: str) -> bool:
    """Whether the label marks a missing file. `diff -N` dates one at the epoch, in local time."""
    if stamp := _STAMP.match(label):
        try:
            return datetime.fromisoformat(stamp[1] + (stamp[2] or "+0000")).timestamp() == 0
        except ValueError:
            return False
    return bool(_ABSENT.fullmatch(label))


def git_names(text: str) -> tuple[str, str]:
    """Split what follows `diff --git`, where names may hold spaces."""
    if quoted := _QUOTED.match(text):
        return unquote(quoted[0]), unquote(text[quoted.end() + 1 :])
    cut = len(text) // 2
    if text.endswith('"') and ' "' in text:
        cut = text.index(' "')
    elif text[cut : cut + 1] != " " or text[2:cut] != text[cut + 3 :]:
        cut = text.index(" b/") if " b/" in text else _middle_space(text)
    return unquote(text[:cut]), unquote(text[cut + 1 :])


def _middle_space(text: str) -> int:
    """The index of the middle space, which divides `a/NAME b/NAME` even if NAME has spaces."""
    spaces = [found.start() for found in re.finditer(" ", text)]
    return spaces[len(spaces) // 2] if spaces else len(text)


def take_fields(part: Part, fields: dict[str, str]) -> None:
    for move in ("rename", "copy"):
        source, target = fields.get(f"{move} from"), fields.get(f"{move} to")
        if source and target:
            part.move, part.old, part.new = move, unquote(source), unquote(target)
        elif source or target:
            raise Flaw(f"the header is incomplete: it has half of a {move}")
    if "new file mode" in fields and part.new:
        part.old = None
    if "deleted file mode" in fields and part.old:
        part.new = None
    modes = [value for key, value in fields.items() if key.endswith("mode")]
    if ids := _IDS.fullmatch(fields.get("index", "")):
        part.old_id, part.new_id = ids[1], ids[2]
        modes += filter(None, [ids[3]])
    for mode in modes:
        if not re.fullmatch("100[0-7]{3}|120000", mode):
            kind = "a submodule" if mode == "160000" else f"of mode {mode}"
            raise Flaw(f"it is {kind}, and the package holds only regular files")
    part.is_symlink = "120000" in modes
    if part.is_symlink and set(modes) != {"120000"}:
        raise Flaw("the header is malformed: it calls the file both a symlink and a regular file")
    if mode := fields.get("new file mode") or fields.get("new mode", ""):
        part.executable = bool(int(mode, 8) & 0o100)


def require_content(part: Part, fields: dict[str, str]) -> None:
    """Refuse a part without hunks, unless git writes none for it.

    That is so for a mode change, an exact rename or copy, a deletion under -D and an empty file.
    """
    if part.hunks:
        return
    if fields.keys() <= {"index", "headers"} and part.old_id == part.new_id:
        raise EmptyHeader(NO_HUNK)
    if part.old is None:
        complete = not part.new_id or has_id(b"", part.new_id)
    elif part.new is None:
        complete = True
    else:
        unchanged = part.old_id == part.new_id and fields.get("similarity index", "100%") == "100%"
        complete = unchanged and bool(part.move or "new mode" in fields)
    if not complete or "headers" in fields:
        raise Flaw(NO_HUNK, UNIFIED_HINT)
