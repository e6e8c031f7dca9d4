"""Cuts the interpreter's overhead, which is mostly working out the same types again and again.

Each shortcut remembers an answer of Triton's own, or skips work whose result Triton discards.
All arithmetic stays Triton's.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any


def take_shortcuts(interpreter: Any) -> None:
    core, builder = interpreter.tl.core, interpreter.interpreter_builder
    # The overflow test of each integer operation ends in an assertion that only debug mode runs.
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once(interpreter)
    _remember_numpy_types(interpreter)
    _remember_shapes(core)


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


def _remember_numpy_types(interpreter: Any) -> None:
    compute, known = interpreter._get_np_dtype, {}

    def remembered(kind: Any) -> Any:
        if kind.name not in known:
            known[kind.name] = compute(kind)
        return known[kind.name]

    interpreter._get_np_dtype = remembered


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
