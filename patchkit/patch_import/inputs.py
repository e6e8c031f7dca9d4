"""What `import` reads: files, standard input, folders and quilt series."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from patchkit import progress
from patchkit.diffs import limits
from patchkit.errors import BadInput
from patchkit.files import File, FolderFiles, is_private, read_file
from patchkit.packages import SGLANG
from patchkit.remote.text import decode
from patchkit.snapshot import is_backup

_SUFFIXES = (".patch", ".diff", ".mbox", ".eml")
PIPE = "|"
"""A pipe has no name, so its origin is this and a hash of what came through it."""


@dataclass(frozen=True)
class Input:
    """A patch file, or a folder of replacement files."""

    name: str
    data: bytes = b""
    replacements: dict[str, File] = field(default_factory=dict)
    origin: str = ""
    """What was named: a file or, ending in `/`, a folder, by its path from the workspace."""
    is_listed: bool = False
    """Whether that is a whole set of patches: a folder, a quilt series or an mbox."""
    is_numbered: bool = False
    """Whether it came with others, so that its step keeps the number in its name."""


def read_inputs(specs: Sequence[str], root: Path) -> list[Input]:
    """Everything that `specs` name, in order. The size limit is on their sum."""
    inputs: list[Input] = []
    budget = _Budget()
    for spec in specs:
        if spec == "-":
            data = budget.read("standard input", sys.stdin.buffer)
            inputs.append(Input("standard input", data, origin=_pipe(data)))
            continue
        paths, is_listed = _expand(spec)
        named = Path(os.path.abspath(spec))
        named = named.parent if is_listed and not named.is_dir() else named
        origin = os.path.relpath(named, root).encode(errors="replace").decode()
        origin += "/" if named.is_dir() else ""
        if not paths:
            inputs.append(Input(named.name, b"", _replacements(named, budget), origin))
        for path in paths:
            budget.check(path.name, path.stat().st_size)
            with path.open("rb") as stream:
                data = budget.read(path.name, stream)
            if re.match(r"/dev/(stdin|fd/)|/proc/self/fd/", spec):  # As for <(git format-patch).
                origin = _pipe(data)
            is_numbered = is_listed or len(specs) > 1
            inputs.append(Input(path.name, data, {}, origin, is_listed, is_numbered))
    return inputs


def _pipe(data: bytes) -> str:
    return PIPE + hashlib.sha256(data).hexdigest()[:16]


class _Budget:
    def __init__(self) -> None:
        self.used = 0

    def check(self, name: str, size: int) -> None:
        try:
            limits.check_size(self.used + size)
        except BadInput as error:
            raise BadInput(f"{name}: {error.message}", error.hint) from None

    def read(self, name: str, stream: BinaryIO) -> bytes:
        """Read a stream, checking the limit as it goes, since a pipe's size is not known."""
        chunks = []
        while chunk := stream.read(limits.MIB):
            self.check(name, len(chunk))
            self.used += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)


def _expand(spec: str) -> tuple[list[Path], bool]:
    """The patch files that `spec` names, and whether it names a whole set of them."""
    path = Path(spec)
    if not os.path.exists(spec):
        is_address = re.match("https?://", spec)
        hint = "pipe it in: `curl -L ADDRESS.diff | patchkit import - ...`." if is_address else None
        raise BadInput(f"there is no file {spec}", hint or "check the path.")
    listing = next(filter(_is_listing, path.iterdir() if path.is_dir() else [path]), None)
    if listing is None:
        return (_in_folder(path), True) if path.is_dir() else ([path], False)
    if not (found := list(_listed(listing))):
        raise BadInput(f"{listing} holds no patch", "list one on each line.")
    return found, True


def _is_listing(path: Path) -> bool:
    return path.name.lower() in ("series", "series.txt", "series.conf") and path.is_file()


def _in_folder(folder: Path) -> list[Path]:
    """The folder's patch files in numerical order, so that 2 comes before 10."""

    def order(path: Path) -> list[int | str]:
        pieces = re.split("([0-9]+)", path.name.lower())
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    paths = sorted(sorted(p for p in folder.iterdir() if not p.name.startswith(".")), key=order)
    found = [path for path in paths if path.suffix.lower() in _SUFFIXES and not path.is_dir()]
    for path in sorted(set(paths) - set(found)) if found else ():
        advice = "; import it by itself if it holds patches or replacement files" * path.is_dir()
        progress.warn(f"{path} is left out: it is not a .patch or .diff file{advice}")
    return found


def _replacements(folder: Path, budget: _Budget) -> dict[str, File]:
    """The folder's files. If it stands for a folder of the package, their names start there."""
    starts = [at for at, word in enumerate(folder.parts) if word in (SGLANG.name, "srt")]
    is_inside = starts and (
        starts[-1] == len(folder.parts) - 1 or folder.parts[starts[-1]] == "srt"
    )
    prefix = "/".join([*folder.parts[starts[-1] :], ""]) if is_inside else ""
    files = {}
    for name in FolderFiles(folder).paths():
        if name.lower().endswith(_SUFFIXES):
            raise BadInput(f"{folder} holds no patch itself, but {name} is one", "name its folder.")
        if is_backup(name) or name.endswith(".pyc") or "/." in f"/{name}":
            progress.warn(f"{folder / name} is left out: it is hidden, or a backup")
            continue
        if is_private(folder / name, folder):
            progress.warn(f"{folder / name} is left out: it is private. `chmod o+r` lets it in")
            continue
        budget.check(name, size := (folder / name).stat().st_size)
        budget.used += size
        files[prefix + name] = read_file(folder / name)
    if not files:
        raise BadInput(f"{folder} holds no patch", f"patch files end in {', '.join(_SUFFIXES)}.")
    return files


def _listed(listing: Path) -> Iterator[Path]:
    """Quilt's format: a name and options on each line, and `#` before a comment."""
    _Budget().check(listing.name, listing.stat().st_size)
    for number, line in enumerate(decode(listing.read_bytes(), "replace").splitlines(), 1):
        words = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].split()
        # The prefix is worked out anyway, so -p has nothing to add.
        while len(words) > 1 and re.fullmatch(r"-p\d*|\d+|-R", words[-1]):
            if words.pop() == "-R":
                raise BadInput(
                    f"{listing}:{number}: -R asks for a patch to be reversed, which is never done",
                    "make the reverse patch (`interdiff PATCH /dev/null`) and list that.",
                )
        if not words:
            continue
        name = " ".join(words)
        places = (listing.parent / name, listing.parent / "patches" / name)
        if not (path := next(filter(os.path.isfile, places), None)):
            raise BadInput(f"{listing}:{number}: there is no file {name}", "correct that line.")
        yield path
