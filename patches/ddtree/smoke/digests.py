"""Names for cached things that change whenever what they were made from does."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def folder_digest(folder: Path) -> str:
    """Covers every file but bytecode."""
    files = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if "__pycache__" not in path.parts and path.is_file():
            files[name] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digest(files)
