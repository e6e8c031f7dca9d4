"""Where and with what `verify --launch`, `bench` and `serve` launch."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from patchkit import progress
from patchkit.errors import BadInput
from patchkit.remote.jobs.devices import DeviceNeeds
from patchkit.remote.jobs.like_service import service_launch
from patchkit.remote.jobs.model_paths import locate_model
from patchkit.remote.redact import MASK, is_secret, printable, redact
from patchkit.remote.sglang.flags import cards_needed
from patchkit.remote.sglang.launch_command.command import Command, flag_groups
from patchkit.snapshot import Snapshot
from patchkit.targets.config import find_host
from patchkit.targets.connection import connect
from patchkit.workflows.jobs import Place, place_of
from patchkit.workspace import Workspace


@dataclass(frozen=True)
class LaunchOptions:
    on: str | None = None  # A host; None is this machine.
    gpu: str | None = None
    python: Path | None = None
    model: str | None = None  # A folder where the launch runs, or a name on the model hub.
    draft: str | None = None
    timeout: float = 900  # Seconds, for each import, start or request.
    flags: tuple[str, ...] = ()  # For every server.
    like_service: bool = False

    def checked(self) -> Self:
        """Validate the options before anything slow begins, and make local folders absolute."""
        if self.like_service and not self.on:
            raise BadInput("--like-service needs --on", "name the host whose service to copy.")
        if self.draft and not (self.model or self.like_service):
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

    def with_service(self, workspace: Workspace, without: Sequence[str] = ()) -> Self:
        """With --like-service, the service's models and flags, under those that were given.

        The service's flags that `without` names are left out.
        """
        if not (self.like_service and self.on):
            return self
        host = find_host(workspace, self.on)
        with connect(host) as connection:
            found = connection.call(service_launch, host.service_settings())
        options = replace(
            self,
            model=self.model or found.model,
            draft=self.draft or (None if self.model else found.draft),  # It fits only its model.
            flags=Command(found.flags).edited(self.flags, without).flags,
            like_service=False,
        )
        draft = ["--draft", options.draft] if options.draft else []
        words = ["--model", str(options.model), *draft, "--", *options.masked_flags()]
        names = " ".join(
            [*found.left_out, *(n for n, *_ in flag_groups(found.flags) if n in without)]
        )
        left_out = f"\n  left out: {names}" if names else ""
        progress.say("like the service", "cyan", printable(shlex.join(words) + left_out))
        return options

    def place(self, snapshot: Snapshot) -> Place:
        needs = DeviceNeeds(self.gpu, self.flags)
        return place_of(snapshot, needs, on=self.on, python=self.python, step_timeout=self.timeout)

    def masked_flags(self) -> tuple[str, ...]:
        """The flags with secrets masked, for a receipt or a result."""
        groups = flag_groups(self.flags)
        return tuple(
            w for g in groups for w in ([g[0], MASK] if is_secret(g[0]) else map(redact, g))
        )
