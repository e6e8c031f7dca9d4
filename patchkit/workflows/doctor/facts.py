"""A host's environment, as its agent reports it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from patchkit.remote.redact import printable


@dataclass(frozen=True)
class Gpu:
    index: str
    name: str
    capability: str
    mib: str
    driver: str


@dataclass(frozen=True)
class Facts:
    python: str
    executable: str
    machine: str
    sglang: str | None
    package: str | None
    shadowed: list[str]
    """Other copies of the package on the path, which Python does not import."""
    requires: list[str]
    packages: dict[str, str]
    cuda: dict[str, str]
    """The CUDA release that each package was built for, where that shows."""
    torch_archs: list[str]
    torch_error: str | None
    gpus: list[Gpu]
    gpu_error: str | None
    free_bytes: int

    @classmethod
    def from_reply(cls, reply: Any) -> Facts:
        fields = _cleaned(reply)
        return cls(**fields | {"gpus": [Gpu(**gpu) for gpu in fields["gpus"]]})


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return printable(value) if isinstance(value, str) else value
