"""What a series' `smoke/smoke.py` is given, and what it hands back.

It defines `prepare(launch) -> Setup` and `smoke(launch, server, setup) -> str`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any, Protocol

from patchkit.errors import CheckFailed
from patchkit.launch.server import Server

Word = str | Path


class SmokeFailed(CheckFailed):
    """The server ran, and did the wrong thing."""


@dataclass(frozen=True)
class Case:
    """Flags that SGLang's argument handling must accept, or must refuse with `says`."""

    flags: Sequence[Word]
    says: str = ""
    model: Word | None = None  # Overrides `Setup.model`.


@dataclass(frozen=True)
class Setup:
    """The server to start, and the flags to try before that."""

    model: Word
    flags: Sequence[Word] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    accepts: Sequence[Case] = ()
    refuses: Sequence[Case] = ()
    state: Any = None  # For the smoke test's own use.
    tokenizer: bool = False
    warmup: bool = False  # Keep SGLang's own warm-up request.


class Runtime(Protocol):
    """A Python, a tree of SGLang and a device."""

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda"."""

    @property
    def tree(self) -> Path:
        """The folder that holds `sglang/`. It must not be written to."""

    def server(
        self,
        model: Word,
        flags: Sequence[Word] = (),
        env: Mapping[str, str] | None = None,
        *,
        tokenizer: bool = False,
        warmup: bool = False,
    ) -> AbstractContextManager[Server]:
        """Another server, ready, and stopped on the way out. The arguments are as in `Setup`."""

    def run(
        self,
        arguments: Sequence[Word],
        env: Mapping[str, str] | None = None,
        timeout: float = 600,
        input: str | None = None,
    ) -> CompletedProcess[str]:
        """Run the Python, in which `sglang` is the tree, and capture what it prints."""

    # `Launch` has the rest under its own names.

    @property
    def user_flags(self) -> tuple[str, ...]: ...

    @property
    def ranks(self) -> int: ...

    @property
    def timeout(self) -> float: ...

    def cached(self, name: str, build: Callable[[Path], object]) -> Path: ...


@dataclass(frozen=True)
class Launch:
    runtime: Runtime
    model: str | None = None  # The user's --model and --draft.
    draft: str | None = None
    note: Callable[[str], None] = lambda text: None
    purpose: str = "verify"  # The command: "verify", "bench" or "serve".

    @property
    def flags(self) -> tuple[str, ...]:
        """The user's `-- FLAGS`. The runtime adds them to every server that it starts."""
        return self.runtime.user_flags

    @property
    def ranks(self) -> int:
        """The user's --tp."""
        return self.runtime.ranks

    @property
    def timeout(self) -> float:
        return self.runtime.timeout

    def cached(self, name: str, build: Callable[[Path], object]) -> Path:
        """A folder that `build` fills once; put a hash of the recipe in `name`."""
        return self.runtime.cached(name, build)
