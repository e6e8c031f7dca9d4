"""What a decoded patch is made of."""

from __future__ import annotations

import hashlib
import io
from dataclasses import dataclass, field

from patchkit.errors import BadInput, DoesNotFit


class AlreadyApplied(DoesNotFit):
    """The tree holds the change already."""


class Flaw(BadInput):
    """One file's part of a patch cannot be read. It is an error only inside the package."""


class EmptyHeader(Flaw):
    """A file's header with no change below it. git skips one, and so does patchkit."""


@dataclass(frozen=True)
class Hunk:
    """Lines keep their endings. Positions count from 0, and are None after a bare `@@`."""

    old: list[str]
    new: list[str]
    old_at: int | None
    new_at: int | None
    leading: int  # Lines of context before the first change.
    trailing: int
    heading: str = ""  # Text that must come earlier in the file ("*** Begin Patch" only).

    def reversed(self) -> Hunk:
        return Hunk(self.new, self.old, self.new_at, self.old_at, self.leading, self.trailing)


@dataclass(frozen=True)
class Blob:
    """The content in a `GIT binary patch`, still compressed."""

    is_delta: bool
    size: int
    deflated: bytes


@dataclass
class Part:
    """One file's part of a patch. A name is None on the side where the file does not exist."""

    old: str | None
    new: str | None
    line: int  # Its first and last lines in the patch, from 1.
    last_line: int = 0
    hunks: list[Hunk] = field(default_factory=list)
    blob: Blob | None = None
    move: str | None = None  # "rename" or "copy"
    executable: bool | None = None
    old_id: str = ""  # From git's `index` line.
    new_id: str = ""
    from_git: bool = False
    is_symlink: bool = False  # Then its one line is the link's target.
    unconditional: bool = False  # A deletion that does not say what the file holds.
    flaw: Flaw | None = None
    # How the patch may have been damaged in transit. If set, the result must match `index`.
    doubt: str | None = None
    commit: int = 0  # Its commit's number, where several commits are applied as one step.

    @property
    def name(self) -> str:
        return self.new or self.old or "(no name)"


def lines_of(data: bytes) -> list[str]:
    """Split at "\\n" alone, as diff does: `splitlines` also splits at a lone CR."""
    return [line.decode(errors="surrogateescape") for line in io.BytesIO(data)]


def bytes_of(lines: list[str]) -> bytes:
    return b"".join([line.encode(errors="surrogateescape") for line in lines])


def excerpt(line: str) -> str:
    return repr(line.removesuffix("\n")[:120])


def has_id(data: bytes, abbreviated: str) -> bool:
    """Whether git names this content so, in a SHA-1 or a SHA-256 repository."""
    return bool(abbreviated) and any(
        hashlib.new(kind, b"blob %d\0%s" % (len(data), data), usedforsecurity=False)
        .hexdigest()
        .startswith(abbreviated)
        for kind in ("sha1", "sha256")
    )
