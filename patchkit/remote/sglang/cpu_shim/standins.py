"""Stand-ins for packages that SGLang imports and a text-only CPU run never calls."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _StandIn(type):
    """A class, so that it serves in annotations and as a base class. Calling it raises."""

    def __getattr__(cls, name: str) -> _StandIn:
        return _stand_in(type(cls), cls.__name__, name)

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        raise RuntimeError(f"{cls.__name__} was called, but on a CPU it is only a stand-in")


class InertStandIn(_StandIn):
    """Calling it does nothing. For a process that starts as if on a GPU and computes nothing."""

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        return cls


def _stand_in(kind: type[_StandIn], owner: str, name: str) -> _StandIn:
    if name.startswith("__"):
        raise AttributeError(name)
    return kind(f"{owner}.{name}", (), {})


class StandInFinder:
    """Makes these modules, and all below them, importable."""

    def __init__(self, modules: Sequence[str], kind: type[_StandIn] = _StandIn) -> None:
        self._kind = kind
        self._prefixes = tuple(module + "." for module in modules)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not (name + ".").startswith(self._prefixes):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            __version__="0",  # transformers parses it.
            __getattr__=lambda name: _stand_in(self._kind, module.__name__, name),
        )
