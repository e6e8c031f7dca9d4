"""patchkit's own sources, as they are sent to another Python.

The same files go to the agent, into an Ansible bundle, and into the folder of a job or a probe.
They are read through the import system, so an agent can pass on what it holds only in memory.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import patchkit

ROOT = os.path.dirname(os.path.dirname(patchkit.__file__))
_IMPORT = re.compile(
    rb"from (patchkit\.(?:remote|launch|errors|packages)[\w.]*) import (?:\(([^)]*)\)|([\w, ]+))"
)
_LOADER: Any = patchkit.__loader__


@functools.lru_cache(None)
def read(path: str) -> bytes | None:
    """`path` is relative to the folder that holds `patchkit/`."""
    try:
        return _LOADER.get_data(os.path.join(ROOT, path))
    except OSError:
        return None


def files_for(*modules: str) -> dict[str, bytes]:
    """These modules and all that they import, by path. Functions' own imports count too."""
    files, names, seen = {}, list(modules), set()
    for name in names:
        if not name or name in seen:
            continue
        seen.add(name)
        stem = name.replace(".", "/")
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            if (source := read(path)) is not None:
                files[path] = source
                names += [name.rpartition(".")[0], *_imported(source)]
                break
    return files


def all_files() -> dict[str, bytes]:
    """Every source that a job's smoke test or servers may import. Not for use in the agent."""
    found = (Path(ROOT, "patchkit", folder).rglob("*.py") for folder in ("remote", "launch"))
    files = {str(file.relative_to(ROOT)): file.read_bytes() for each in found for file in each}
    return {**files_for("patchkit.errors", "patchkit.packages"), **files}


def receive(files: Mapping[str, bytes]) -> None:
    """In the agent: make more modules importable."""
    if files:
        _LOADER.files.update(files)
        read.cache_clear()


@functools.lru_cache(None)
def _imported(source: bytes) -> list[str]:
    names = []
    for module, listed, in_line in _IMPORT.findall(source):
        # In `from package import name`, a name in lower case may be a module.
        members = re.findall(rb"\b[a-z]\w*", listed or in_line)
        names += [module, *(module + b"." + member for member in members)]
    return [name.decode() for name in names]
