"""snapshot/lock.toml: which package the snapshot holds, and where it came from."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from patchkit import tomlfile
from patchkit.files import write_atomically

FORMAT = 1
NAME = "lock.toml"


@dataclass(frozen=True)
class Lock:
    version: str
    origin: str
    content_hash: str
    """`git:` and the id of the git tree that holds `sglang/`: every path, byte and mode."""
    python: str | None = None
    """For a `pypi:` origin, the Python whose wheel it is: compiled files differ by Python."""

    @classmethod
    def read(cls, folder: Path) -> Lock | None:
        if not (folder / NAME).exists():
            return None
        table = tomlfile.load(folder / NAME)
        table.check_format(FORMAT)
        table.allow("format", "version", "origin", "content_hash", "python")
        required = (table.required(key, str) for key in ("version", "origin", "content_hash"))
        version, origin, content_hash = required
        return cls(version, origin, content_hash, table.optional("python", str))

    def write(self, folder: Path) -> None:
        lines = ["# Written by `patchkit pull`.", f"format = {FORMAT}"]
        for key, value in asdict(self).items():
            if value is not None:  # A JSON string is also a TOML one.
                lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
        write_atomically(folder / NAME, "\n".join([*lines, ""]).encode(errors="replace"))
