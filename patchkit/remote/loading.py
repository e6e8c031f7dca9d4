"""Load a series' own Python, which is not on `sys.path`: codemods, checks and smoke tests."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType


def load_by_location(package: str, file: Path, root: Path | None = None) -> ModuleType:
    """Run `file` afresh, as a member of a package of that name, so it can import its neighbours.

    The package is the folder `root`, or else the one that holds the file.
    """
    root = root or file.parent
    for name in modules_of(package):
        del sys.modules[name]
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(root)]
    importlib.invalidate_caches()
    parent = ".".join([package, *file.relative_to(root).parent.parts])
    module = sys.modules[f"{parent}.{file.stem}"] = ModuleType(f"{parent}.{file.stem}")
    module.__file__, module.__package__ = str(file), parent
    # Python judges bytecode by size and whole seconds, so it could outlive a quick edit.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), module.__dict__)
    finally:
        sys.dont_write_bytecode = before
    return module


def modules_of(package: str) -> dict[str, ModuleType]:
    """Those that are loaded, by name."""
    return {n: module for n, module in sys.modules.items() if f"{n}.".startswith(f"{package}.")}
