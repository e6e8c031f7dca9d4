"""Where and with what `verify --launch` launches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from patchkit.errors import BadInput
from patchkit.remote.jobs.model_paths import locate_model


@dataclass(frozen=True)
class LaunchOptions:
    on: str | None = None  # A host; None is this machine.
    gpu: str | None = None
    python: Path | None = None
    model: str | None = None  # A folder where the launch runs, or a name on the model hub.
    draft: str | None = None
    timeout: float = 900  # Seconds, for each import, start or request.

    def checked(self) -> LaunchOptions:
        """With local folders made absolute; raises BadInput before anything slow begins."""
        if self.draft and not self.model:
            raise BadInput("--draft needs --model", "a drafter fits one target model; give both.")
        if self.on and self.python:
            raise BadInput(
                "--python names an environment on this machine, and --on a host",
                "name the host's environment as HOST:/path/to/venv.",
            )
        if self.on:
            return self
        return replace(
            self,
            model=locate_model("--model", self.model),
            draft=locate_model("--draft", self.draft),
        )
