"""Where and with what `verify --launch`, `bench` and `serve` launch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from patchkit.errors import BadInput
from patchkit.launch.flags import cards_needed
from patchkit.remote.jobs.model_paths import locate_model
from patchkit.remote.launch_command.command import flag_groups
from patchkit.remote.redact import MASK, is_secret, redact
from patchkit.snapshot import Snapshot

if TYPE_CHECKING:
    from patchkit.workflows.jobs import Place


@dataclass(frozen=True)
class LaunchOptions:
    on: str | None = None  # A host; None is this machine.
    gpu: str | None = None
    python: Path | None = None
    model: str | None = None  # A folder where the launch runs, or a name on the model hub.
    draft: str | None = None
    timeout: float = 900  # Seconds, for each import, start or request.
    flags: tuple[str, ...] = ()  # For every server.

    def checked(self) -> LaunchOptions:
        """With local folders made absolute; raises BadInput before anything slow begins."""
        if self.draft and not self.model:
            raise BadInput("--draft needs --model", "a drafter fits one target model; give both.")
        if self.on and self.python:
            raise BadInput(
                "--python names an environment on this machine, and --on a host",
                "name the host's environment as HOST:/path/to/venv.",
            )
        if self.flags and not self.flags[0].startswith("--"):
            raise BadInput(
                f"{self.flags[0]} is not a server flag",
                "SGLang's flags follow `--`, as in -- --tp 2.",
            )
        cards_needed(self.flags)
        if self.on:
            return self
        return replace(
            self,
            model=locate_model("--model", self.model),
            draft=locate_model("--draft", self.draft),
        )

    def place(self, snapshot: Snapshot) -> Place:
        from patchkit.remote.jobs.devices import Needs
        from patchkit.workflows.jobs import place_of

        needs = Needs(self.gpu, self.flags)
        return place_of(snapshot, needs, on=self.on, python=self.python, step_timeout=self.timeout)

    def masked_flags(self) -> tuple[str, ...]:
        """For a receipt or a result."""
        groups = flag_groups(self.flags)
        return tuple(
            w for g in groups for w in ([g[0], MASK] if is_secret(g[0]) else map(redact, g))
        )
