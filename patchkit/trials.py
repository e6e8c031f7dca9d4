"""What the patchkit commands that `bisect` runs tell it, beyond the exit status of a script."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

LOG = "PATCHKIT_TRIAL_LOG"


@dataclass
class TrialNotes:
    problems: set[str] = field(default_factory=set)
    """What the rungs found."""
    errors: set[str] = field(default_factory=set)
    obstacles: set[str] = field(default_factory=set)
    """Errors that say nothing about the stack, such as a host that did not answer."""
    hosts: set[str] = field(default_factory=set)
    """Where `try` was run."""

    @classmethod
    def read(cls, log: Path) -> Self:
        notes = cls()
        for kind, text in map(json.loads, log.read_text().splitlines()):
            getattr(notes, kind).add(text)
        return notes

    def causes(self) -> set[str]:
        """Why patchkit failed, less the paths and numbers that differ from stack to stack."""
        lines = (text.strip().rpartition("\n")[2] for text in self.problems or self.errors)
        return {re.sub(r"\S*/\S*|\d+", "", line) for line in lines}


def note(kind: Literal["problems", "errors", "obstacles", "hosts"], text: str) -> None:
    """Does nothing outside a trial."""
    if (log := os.environ.get(LOG)) and os.path.exists(log):
        with open(log, "a") as stream:
            print(json.dumps([kind, text]), file=stream)
