"""Write commits with `git fast-import`: one process, and no working file is read or touched."""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO

from patchkit.files import PACKAGE, File
from patchkit.git import fast_import_path
from patchkit.snapshot.record import Record
from patchkit.snapshot.sealed import SealedGit

Commit = tuple[str, Iterable[tuple[str, File | None]]]
"""A message, and the new contents by path."""

COMMITTER = "patchkit"
# With a fixed author and time, a commit's id depends on its content alone.
_AUTHOR = b"%s <> 946684800 +0000" % COMMITTER.encode()
_BRANCH = b"refs/patchkit/newest"


def write_history(
    repository: SealedGit, parent: str | None, commits: Iterable[Commit], tags: dict[str, Record]
) -> None:
    """Add `commits` on top of `parent`, and point each of `tags` at the last."""
    with repository.feeding("fast-import", "--quiet", "--force", "--done", "--depth=0") as out:
        out.write(b"reset %s\n%s" % (_BRANCH, f"from {parent}\n".encode() if parent else b""))
        for message, files in commits:
            out.write(b"commit %s\ncommitter %s\n" % (_BRANCH, _AUTHOR))
            _write_data(out, message.encode(errors="replace"))
            for path, file in files:
                quoted = fast_import_path(f"{PACKAGE}/{path}")
                if file is None:
                    out.write(b"D %s\n" % quoted)
                else:
                    mode = b"100755" if file.executable else b"100644"
                    out.write(b"M %s inline %s\n" % (mode, quoted))
                    _write_data(out, file.data)
        for name, record in tags.items():
            out.write(b"tag %s\nfrom %s\ntagger %s\n" % (name.encode(), _BRANCH, _AUTHOR))
            _write_data(out, record.dumps().encode())
        out.write(b"done\n")


def _write_data(out: IO[bytes], data: bytes) -> None:
    out.writelines((b"data %d\n" % len(data), data, b"\n"))
