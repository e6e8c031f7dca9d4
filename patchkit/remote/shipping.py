"""patchkit's own sources, as they are sent to another Python.

The same files go to the agent, into an Ansible bundle, and into the folder of a job or a probe.
"""

import functools
from collections.abc import Iterator
from importlib import resources
from types import ModuleType
from typing import Any

import patchkit

_SHIPPED = ("__init__.py", "errors.py", "packages.py", "launch", "remote")


@functools.cache
def all_files() -> dict[str, bytes]:
    """Each source, by its path from the folder that holds `patchkit/`."""
    if in_memory := getattr(patchkit.__loader__, "files", None):  # In the agent.
        return in_memory
    top = resources.files(patchkit)  # A folder, or the zip file of a bundle.
    return dict(file for name in _SHIPPED for file in _sources(f"patchkit/{name}", top / name))


def source_of(module: ModuleType) -> bytes:
    return all_files()[module.__name__.replace(".", "/") + ".py"]


def _sources(path: str, entry: Any) -> Iterator[tuple[str, bytes]]:
    if entry.is_dir():
        for child in entry.iterdir():
            yield from _sources(f"{path}/{child.name}", child)
    elif path.endswith(".py") and entry.is_file():
        yield path, entry.read_bytes()
