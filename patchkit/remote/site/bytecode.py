"""Bytecode for the files that a deployment replaces."""

import functools
import importlib.util
import marshal
import os
import re
import sys
import warnings
from pathlib import Path

_CHECKED_HASH = (0b11).to_bytes(4, "little")  # PEP 552
_CACHE_ENDING = re.compile(r"[^.]+(\.opt-\w+)?\.pyc")


def cache_of(source: str) -> str:
    folder, name = os.path.split(source)
    return os.path.join(folder, "__pycache__", f"{name[:-3]}.{sys.implementation.cache_tag}.pyc")


def caches_of(source: Path) -> list[Path]:
    """The bytecode that any Python, at any optimisation level, may have left for `source`."""
    folder, stem = source.parent / "__pycache__", f"{source.stem}."
    try:
        names = [name for name in os.listdir(folder) if name.startswith(stem)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in names if _CACHE_ENDING.fullmatch(name, len(stem))]


@functools.cache
def compiled(source: bytes, filename: str) -> bytes | str:
    """The .pyc file, or the reason why there is none.

    It names its source by hash. One that goes by time and size can outlive a later edit.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(source, filename, "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError) as error:
        return str(error)
    header = importlib.util.MAGIC_NUMBER + _CHECKED_HASH + importlib.util.source_hash(source)
    return header + marshal.dumps(code)
