"""What is applied. It is the message of a git tag, so it moves in one step with the commits."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from patchkit.errors import BadInput

FORMAT = 1


@dataclass(frozen=True)
class AppliedStep:
    series: str
    step: str
    variant: str | None
    outcome: str
    paths: tuple[str, ...]


@dataclass(frozen=True)
class Record:
    series: tuple[str, ...] = ()
    steps: tuple[AppliedStep, ...] = ()
    fingerprint: str = ""
    """A hash of everything that the steps were computed from."""

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def loads(cls, text: str) -> Record:
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise BadInput("a newer patchkit wrote this snapshot", "upgrade patchkit.")
        steps = (AppliedStep(**step | {"paths": tuple(step["paths"])}) for step in fields["steps"])
        return cls(tuple(fields["series"]), tuple(steps), fields["fingerprint"])
