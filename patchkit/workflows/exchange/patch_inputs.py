"""What `import` reads: files, standard input, folders of patches and quilt series."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from patchkit import progress
from patchkit.diffs import limits
from patchkit.errors import BadInput
from patchkit.remote.text import decode

_SUFFIXES = (".patch", ".diff", ".mbox", ".eml")


@dataclass(frozen=True)
class PatchFile:
    name: str
    data: bytes


def read_inputs(specs: Sequence[str]) -> list[PatchFile]:
    """Every patch file that `specs` name, in order. The size limit is on their sum."""
    files: list[PatchFile] = []
    total = 0
    for path in (path for spec in specs for path in _expand(spec)):
        name = path.name if path else "standard input"
        try:
            if path is None:
                data = _read(sys.stdin.buffer, total)
            else:
                limits.check_size(total + path.stat().st_size)
                with path.open("rb") as stream:
                    data = _read(stream, total)
        except BadInput as error:
            raise BadInput(f"{name}: {error.message}", error.hint) from None
        files.append(PatchFile(name, data))
        total += len(data)
    return files


def _read(stream: BinaryIO, total: int) -> bytes:
    """A pipe does not tell its size beforehand."""
    chunks = []
    while chunk := stream.read(limits.MIB):
        total += len(chunk)
        limits.check_size(total)
        chunks.append(chunk)
    return b"".join(chunks)


def _expand(spec: str) -> Sequence[Path | None]:
    if spec == "-":
        return [None]
    path = Path(spec)
    if not os.path.exists(spec):
        is_address = re.match("https?://", spec)
        hint = "pipe it in: `curl -L ADDRESS.diff | patchkit import - ...`." if is_address else None
        raise BadInput(f"there is no file {spec}", hint or "check the path.")
    if path.is_dir():
        listing = next((entry for entry in path.iterdir() if _is_listing(entry)), None)
        found = list(_listed(listing)) if listing else _in_folder(path)
    else:
        found = list(_listed(path)) if _is_listing(path) else [path]
    if not found:
        raise BadInput(f"{spec} holds no patch", f"patch files end in {', '.join(_SUFFIXES)}.")
    return found


def _is_listing(path: Path) -> bool:
    return path.name.lower() in ("series", "series.txt", "series.conf") and path.is_file()


def _in_folder(folder: Path) -> list[Path]:
    """In the order of their numbers, so that 2 comes before 10."""

    def order(path: Path) -> list[int | str]:
        pieces = re.split("([0-9]+)", path.name.lower())
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    found = []
    for path in sorted(sorted(folder.iterdir()), key=order):
        if path.name.startswith("."):
            continue
        if path.suffix.lower() in _SUFFIXES and not path.is_dir():
            found.append(path)
        else:
            progress.warn(f"{path} is left out: it is not a {' or '.join(_SUFFIXES[:2])} file")
    return found


def _listed(listing: Path) -> Iterator[Path]:
    """Quilt's format: a name and options on each line, and `#` before a comment."""
    limits.check_size(listing.stat().st_size)
    text = decode(listing.read_bytes(), "replace")
    for number, line in enumerate(text.splitlines(), 1):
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
