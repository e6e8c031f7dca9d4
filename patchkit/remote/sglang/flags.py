"""What a server's flags say about the processes, cards and key that it takes."""

from collections.abc import Sequence

from patchkit.errors import BadInput
from patchkit.remote.sglang.launch_command.command import Command, flag_values

ALGORITHM = "--speculative-algorithm"
TOKENIZER_WORKERS = "--tokenizer-worker-num"
_TENSOR = ("--tp", "--tp-size", "--tensor-parallel-size")
_PIPELINE = ("--pp", "--pp-size", "--pipeline-parallel-size")
_DATA = ("--dp", "--dp-size", "--data-parallel-size")


def ranks(flags: Sequence[str]) -> int:
    """The size of the tensor-parallel group."""
    return _size(flags, _TENSOR)


def cards_needed(flags: Sequence[str]) -> int:
    # With data-parallel attention, the replicas share the tensor-parallel group's cards.
    replicas = 1 if "--enable-dp-attention" in flags else _size(flags, _DATA)
    return ranks(flags) * _size(flags, _PIPELINE) * replicas


def takes_api_key(flags: Sequence[str]) -> bool:
    """Before 1.0.1, SGLang does not start with both a key and several tokenizer processes."""
    return Command(tuple(flags)).value_of(TOKENIZER_WORKERS) in (None, "1")


def without_speculation(flags: Sequence[str]) -> Sequence[str]:
    names = [name for name, _ in flag_values(flags) if name.startswith("--speculative-")]
    return Command(tuple(flags)).edited(remove=names).flags


def _size(flags: Sequence[str], names: Sequence[str]) -> int:
    value = Command(tuple(flags)).value_of(*names)
    if value is None:
        return 1
    if not (value.isdecimal() and 1 <= int(value) <= 1024):
        raise BadInput(f"{names[0]} {value!r} is not a number of GPUs", "give one, such as 2.")
    return int(value)
