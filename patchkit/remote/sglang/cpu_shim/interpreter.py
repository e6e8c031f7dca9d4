"""Corrections to Triton's interpreter."""

from typing import Any


def take_first_config(autotuner: Any) -> None:
    """Skip autotuning, which would time each configuration on a GPU."""
    init = autotuner.Autotuner.__init__

    def init_with_one(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self.configs = self.configs[:1]

    autotuner.Autotuner.__init__ = init_with_one


def type_comparisons_as_bool(interpreter: Any) -> None:
    """Make `a < b` a bool.

    The interpreter gives it the type of `a`, and then rejects `mask & (a < b)` as a mask.
    """
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed(*args: object) -> Any:
        result = binary_op(*args)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = typed


def index_with_any_numpy(interpreter: Any) -> None:
    """Triton 3.6 reads a scalar with `int(array)`, which NumPy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patched(tensor: Any, *args: object) -> None:
        patch(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patched
