"""Load a series' own Python: its codemods and checks."""

from __future__ import annotations

import hashlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from patchkit.errors import BadInput, PatchkitError
from patchkit.files import read_file
from patchkit.series.model import Series


def load_module(series: Series, path: str | Path) -> ModuleType:
    """Run a file of the series afresh. It may import its neighbours with `from . import x`."""
    file = Path(os.path.abspath(series.folder / path))
    root, package = _package_of(series, file)
    for name in [name for name in sys.modules if name.startswith(package)]:
        del sys.modules[name]
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(root)]
    importlib.invalidate_caches()
    parent = ".".join([package, *file.relative_to(root).parent.parts])
    module = sys.modules[f"{parent}.{file.stem}"] = ModuleType(f"{parent}.{file.stem}")
    module.__file__, module.__package__ = str(file), parent
    # Bytecode is judged by size and whole seconds, so it could outlive a quick edit.
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with blaming(series):
            exec(compile(read_file(file).data, file, "exec", dont_inherit=True), module.__dict__)
    finally:
        sys.dont_write_bytecode = writes_bytecode
    return module


def loaded_files(series: Series, path: Path) -> set[Path]:
    """The file that `load_module` last ran, and the neighbours that it has imported since."""
    package = _package_of(series, Path(os.path.abspath(path)))[1]
    modules = (module for name, module in sys.modules.items() if name.startswith(package))
    return {Path(file) for module in modules if (file := getattr(module, "__file__", None))}


def _package_of(series: Series, file: Path) -> tuple[Path, str]:
    root = series.folder if file.is_relative_to(series.folder) else file.parent
    return root, f"patchkit_series_{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"


@contextmanager
def blaming(series: Series) -> Iterator[None]:
    """Report a crash in the series' code by its file and line."""
    try:
        yield
    except PatchkitError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(series.folder)]
        place = f"{own[-1].filename}:{own[-1].lineno}" if own else str(series.folder)
        if isinstance(error, SyntaxError) and error.filename:
            place = f"{error.filename}:{error.lineno}"
        raise BadInput(
            f"{place}: {type(error).__name__}: {error}", f"correct the code of {series.name}."
        ) from error
