"""Cuts the interpreter's overhead, which is mostly working out the same types again and again.

Each shortcut remembers an answer of Triton's own, or skips work whose result Triton discards.
All arithmetic stays Triton's.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

_PLAIN_TYPES = frozenset({"fp32", "int32", "int64"})  # Never promoted when both sides agree.


def take_shortcuts(interpreter: Any) -> None:
    core, builder = interpreter.tl.core, interpreter.interpreter_builder
    # The overflow test of each integer operation ends in an assertion that only debug mode runs.
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once(interpreter)
    _remember(interpreter, "_get_np_dtype", lambda kind: kind.name)
    _remember_shapes(core)
    _skip_idle_conversions(interpreter.TritonSemantic, core, builder)


def _patch_language_once(interpreter: Any) -> None:
    """The interpreter patches triton.language anew on every launch and every nested call."""
    patch = interpreter._patch_lang
    done: set[str] = set()

    def patch_once(function: Any) -> object:
        if function.__module__ not in done:
            patch(function)
            done.add(function.__module__)
        scope = getattr(interpreter, "_LangPatchScope", None)
        return scope and scope()  # Empty, so there is nothing to undo.

    interpreter._patch_lang = patch_once


def _remember(owner: object, name: str, key_of: Callable[..., Hashable]) -> None:
    """Cache a function's answers under `key_of(arguments)`, unless that is None."""
    compute, known = getattr(owner, name), {}

    def remembered(*args: Any, **kwargs: Any) -> Any:
        key = key_of(*args, **kwargs)
        if key is None:
            return compute(*args, **kwargs)
        if key not in known:
            known[key] = compute(*args, **kwargs)
        return known[key]

    setattr(owner, name, remembered)


def _remember_shapes(core: Any) -> None:
    tensor_init, block_init = core.tensor.__init__, core.block_type.__init__
    tensors: dict[str, dict[str, Any]] = {}
    blocks: dict[Hashable, dict[str, Any]] = {}

    def new_tensor(self: Any, handle: object, type: Any) -> None:
        if (fields := tensors.get(type.name)) is None:
            tensor_init(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        else:
            self.__dict__ = {**fields, "handle": handle, "type": type, "dtype": type.scalar}

    def new_block(self: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if (fields := blocks.get(key)) is None:
            block_init(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        else:
            self.__dict__ = {**fields, "element_ty": element_ty}

    core.tensor.__init__, core.block_type.__init__ = new_tensor, new_block


def _skip_idle_conversions(semantic: Any, core: Any, builder: object) -> None:
    tensor = core.tensor
    check, broadcast, cast = (
        semantic.binary_op_type_checking_impl,
        semantic.broadcast_impl_value,
        semantic.cast,
    )

    def check_types(self: Any, lhs: Any, rhs: Any, *args: Any, **kwargs: Any) -> Any:
        if type(lhs) is tensor and lhs.dtype.name in _PLAIN_TYPES:
            if type(rhs) is tensor and rhs.dtype.name == lhs.dtype.name:
                return self.broadcast_impl_value(lhs, rhs)
            if type(rhs) is int and -(2**31) <= rhs < 2**31:
                return self.broadcast_impl_value(lhs, self.scalar_constant(rhs, lhs.dtype))
        return check(self, lhs, rhs, *args, **kwargs)

    def broadcast_values(self: Any, lhs: Any, rhs: Any) -> Any:
        return (lhs, rhs) if lhs.type.name == rhs.type.name else broadcast(self, lhs, rhs)

    def cast_value(self: Any, input: Any, dst_ty: Any, fp_downcast_rounding: Any = None) -> Any:
        if input.dtype is dst_ty and fp_downcast_rounding is None:
            return input
        return cast(self, input, dst_ty, fp_downcast_rounding)

    def constant_key(self: Any, value: object, dtype: Any) -> Hashable:
        # Not floats: 0.0 equals -0.0. Nor the compiler's constants, which belong to one kernel.
        interpreted = type(value) is int and self.builder is builder
        return (value, dtype.name) if interpreted else None

    semantic.binary_op_type_checking_impl = check_types
    semantic.broadcast_impl_value, semantic.cast = broadcast_values, cast_value
    _remember(semantic, "scalar_constant", constant_key)
    _remember(
        semantic,
        "computation_type_impl",
        lambda self, a, a_is_scalar, b, *rest: (a.name, a_is_scalar, b.name, *rest),
    )
