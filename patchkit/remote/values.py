"""Rebuild typed values from the JSON that crosses a connection, and check them on the way.

A library such as pydantic would do this, but a host need have nothing installed.
"""

from __future__ import annotations

import functools
import os
import typing
from collections import abc
from pathlib import Path
from typing import Any, Literal

annotations_of = functools.lru_cache(None)(typing.get_type_hints)


class Mismatch(ValueError):
    """A value is not of the type that its annotation names."""


def plain(value: Any) -> Any:
    """The JSON form of a value that `json` cannot encode. A NamedTuple goes as a list."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, abc.Set):
        return list(value)
    if isinstance(value, abc.Mapping):
        return dict(value)
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def parse(kind: Any, value: Any) -> Any:
    """`value` as an instance of the annotation `kind`. Raises Mismatch."""
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind in (Any, object):
        return value
    if kind in (str, int, bool, bytes, type(None)):
        return _checked(value, kind)
    if kind is float:
        return _checked(value, float, int)
    if kind is Path:
        return Path(_checked(value, str))
    if origin is Literal:
        return value if value in inner else _mismatch(value)
    if origin is typing.Union or getattr(origin, "__name__", "") == "UnionType":
        return _first_that_fits(inner, value)
    if origin in (dict, abc.Mapping):
        return {key: parse(inner[1], each) for key, each in _checked(value, dict).items()}
    if origin is tuple and inner[-1:] != (...,):
        is_whole = len(_checked(value, list)) == len(inner)
        return tuple(map(parse, inner, value)) if is_whole else _mismatch(value)
    if origin in (list, tuple, set, frozenset, abc.Sequence):
        build = list if origin is abc.Sequence else origin
        return build(parse(inner[0], each) for each in _checked(value, list))
    return _record(kind, annotations_of(kind), value)


def _record(kind: Any, fields: dict[str, Any], value: Any) -> Any:
    """A NamedTuple, a TypedDict or a dataclass."""
    if type(value) is list and issubclass(kind, tuple) and len(value) == len(fields):
        value = {name: value[at] for at, name in enumerate(fields)}
    if not getattr(kind, "__required_keys__", set()) <= _checked(value, dict).keys() <= {*fields}:
        _mismatch(value)
    parsed = {name: parse(fields[name], each) for name, each in value.items()}
    try:
        return kind(**parsed)
    except TypeError:  # A field with no default is missing.
        return _mismatch(value)


def _first_that_fits(kinds: tuple[Any, ...], value: Any) -> Any:
    for kind in kinds:
        try:
            return parse(kind, value)
        except Mismatch:
            continue
    return _mismatch(value)


def _checked(value: Any, *kinds: type) -> Any:
    return value if type(value) in kinds else _mismatch(value)


def _mismatch(value: Any) -> Any:
    raise Mismatch(f"an unexpected {type(value).__name__}")
