"""Load a series' own Python, which is not on `sys.path`: codemods, checks and smoke tests."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType


class _Uncached(SourceFileLoader):
    """Python judges bytecode by size and whole seconds, so it could outlive a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Finder:
    """Finds modules as Python does, but loads those in a series' folder from their source."""

    def __init__(self) -> None:
        self.roots: set[Path] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        origin = spec.origin if spec and type(spec.loader) is SourceFileLoader else None
        if spec and origin and self.roots.intersection(Path(origin).parents):
            spec.loader = _Uncached(name, origin)
        return spec


_FINDER = _Finder()


def load_by_location(package: str, file: Path, root: Path | None = None) -> ModuleType:
    """Run `file` afresh, as a member of a package of that name, so it can import its neighbours.

    The package is the folder `root`, or else the one that holds the file.
    """
    root = root or file.parent
    if not _FINDER.roots:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)
    _FINDER.roots.add(root)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(root)]
    importlib.invalidate_caches()
    parent = ".".join([package, *file.relative_to(root).parent.parts])
    module = sys.modules[f"{parent}.{file.stem}"] = ModuleType(f"{parent}.{file.stem}")
    module.__file__, module.__package__ = str(file), parent
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), module.__dict__)
    return module
