"""Gives Triton's interpreter the arithmetic of bfloat16 and fp8.

NumPy has neither type, so the interpreter holds their bits as integers, and would add and multiply
those. Here each operation works in float32 and rounds its result once, as a GPU does.
"""

from collections.abc import Callable
from typing import Any

# Triton's name for each type: torch's, and the integer that holds its bits.
_NARROW = {
    "bf16": ("bfloat16", "uint16"),
    "fp8e4nv": ("float8_e4m3fn", "uint8"),
    "fp8e5": ("float8_e5m2", "uint8"),
}
# The builder's arithmetic. Loads, stores and selections only move bits.
_ARITHMETIC = ("binary_op", "unary_op", "create_fma", "create_clampf")


def compute_in_float32(interpreter: Any) -> None:
    import torch

    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle

    def widened(value: Any) -> Any:
        if not (isinstance(value, handle) and _is_narrow(value.dtype)):
            return value
        kind = getattr(torch, _NARROW[value.dtype.scalar.name][0])
        return handle(torch.from_numpy(value.data.copy()).view(kind).float().numpy(), tl.float32)

    def rounded(value: Any, to: Any) -> Any:
        kind, bits = (getattr(torch, name) for name in _NARROW[to.name])
        exact = torch.from_numpy(value.data.astype("float32"))
        if kind.itemsize == 1:  # A GPU's conversion to fp8 saturates.
            exact = exact.clamp(torch.finfo(kind).min, torch.finfo(kind).max)
        return handle(exact.to(kind).view(bits).numpy(), to)

    def arithmetic(operation: Callable[..., Any]) -> Callable[..., Any]:
        def in_float32(self: Any, first: Any, *rest: Any) -> Any:
            if not _is_narrow(first.dtype):
                return operation(self, first, *rest)
            result = operation(self, widened(first), *map(widened, rest))
            return result if result.data.dtype == bool else rounded(result, first.dtype.scalar)

        return in_float32

    cast, dot, reduce = (
        builder.cast_impl,
        builder.create_dot,
        interpreter.ReduceScanOpInterface.apply,
    )

    def convert(self: Any, value: Any, to: Any, _rounding: object = None) -> Any:
        value = widened(value)
        return rounded(value, to.scalar) if _is_narrow(to) else cast(self, value, to)

    def as_tensor(value: Any, like: Any) -> Any:
        return tl.tensor(
            value, like.type.with_element_ty(value.dtype) if like.shape else value.dtype
        )

    def reduce_in_float32(self: Any, inputs: Any) -> Any:
        if not isinstance(inputs, tuple) or not any(_is_narrow(one.dtype) for one in inputs):
            return reduce(self, inputs)
        results = reduce(self, tuple(as_tensor(widened(one.handle), one) for one in inputs))
        return tuple(
            as_tensor(rounded(result.handle, one.dtype), result)
            if _is_narrow(one.dtype)
            else result
            for one, result in zip(inputs, results, strict=True)
        )

    for name in _ARITHMETIC:
        setattr(builder, name, arithmetic(getattr(builder, name)))
    builder.cast_impl = builder.create_fp_to_fp = convert
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    builder.get_bf16 = lambda self, value: rounded(self.get_fp32(value), tl.bfloat16)
    interpreter.ReduceScanOpInterface.apply = reduce_in_float32


def _is_narrow(kind: Any) -> bool:
    return kind.scalar.name in _NARROW
