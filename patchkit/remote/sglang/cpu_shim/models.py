"""A model registry that imports a model when it is first asked for."""

import importlib
import re
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path

_PACKAGE = "sglang.srt.models"


class LazyModels(MutableMapping[str, type]):
    """Architecture -> class. Anything but a plain look-up imports them all, as SGLang does."""

    def __init__(self, registry: str, import_all: Callable[[str], dict[str, type]]) -> None:
        self._folder, self._import_all = Path(registry).parent, import_all
        self._known: dict[str, type] = {}

    def __getitem__(self, architecture: str) -> type:
        if architecture not in self._known:
            self._import_definers(architecture)
        return self._known.get(architecture) or self._all()[architecture]

    def __setitem__(self, architecture: str, model: type) -> None:
        self._known[architecture] = model

    def __delitem__(self, architecture: str) -> None:
        del self._known[architecture]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def _all(self) -> dict[str, type]:
        return self._import_all(_PACKAGE) | self._known

    def _import_definers(self, architecture: str) -> None:
        definition = re.compile(rb"\nclass %s\b" % re.escape(architecture).encode())
        for file in sorted(self._folder.glob("*.py")):
            if definition.search(file.read_bytes()):
                entry = getattr(
                    importlib.import_module(f"{_PACKAGE}.{file.stem}"), "EntryClass", []
                )
                for model in entry if isinstance(entry, list) else [entry]:
                    self._known.setdefault(model.__name__, model)
