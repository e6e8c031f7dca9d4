"""Makes packages importable that SGLang imports and the kit's servers never call."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

ABSENT = (
    "sgl_kernel",  # Its submodules: quantization, all-reduce, FlashAttention, KV offloading.
    "compressed_tensors",  # Quantized checkpoints.
    "soundfile",  # Audio input.
    "IPython",  # Notebook output.
)


class Absent(type):
    """A class, so that it serves in annotations and as a base class. Calling it raises."""

    def __getattr__(cls, name: str) -> Absent:
        return absent(cls.__name__, name)

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{cls.__name__} was called, but the GPU kit does not carry it")


def absent(owner: str, name: str) -> Absent:
    if name.startswith("__"):
        raise AttributeError(name)
    return Absent(f"{owner}.{name}", (), {})


class AbsentFinder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in ABSENT:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            __version__="0",  # transformers parses it.
            __getattr__=lambda name: absent(module.__name__, name),
        )


def install() -> None:
    """Last among the finders, so that a package that is installed wins."""
    sys.meta_path.append(AbsentFinder())
