"""How large a patch may be. The diff between two SGLang releases is tens of megabytes."""

from patchkit.errors import BadInput

MIB = 1 << 20
MAX_BYTES = 256 * MIB
MAX_LINES = 10_000_000
# Compressed parts and copies let a small patch expand to a huge result.
MAX_RESULT_BYTES = 1024 * MIB

_HINT = "check that this is the right file, or split it into several patches."


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"the patch is larger than the limit of {MAX_BYTES // MIB} MiB", _HINT)


def check_lines(count: int) -> None:
    if count > MAX_LINES:
        raise BadInput(f"the patch is longer than the limit of {MAX_LINES:,} lines", _HINT)


def check_result(size: int) -> None:
    if size > MAX_RESULT_BYTES:
        limit = MAX_RESULT_BYTES // MIB
        raise BadInput(f"the patched files are larger than the limit of {limit} MiB", _HINT)
