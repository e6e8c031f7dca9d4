"""The size limit on a single file of a series, the snapshot or a host's package."""

from pathlib import Path

from patchkit.errors import BadInput

MAX_FILE_BYTES = 512 << 20


def check_size(name: str | Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadInput(
            f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB for one file",
            "keep models, logs and core dumps outside the package and the series.",
        )
