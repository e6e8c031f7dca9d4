"""What is applied. It is the message of a git tag, so it changes together with the commits."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Self

from patchkit.errors import BadInput

FORMAT = 1


@dataclass(frozen=True)
class AppliedStep:
    series: str
    step: str
    variant: str | None
    outcome: str
    paths: tuple[str, ...]
    """The files that it changed, as they are shown. A step that changed any has a commit."""


@dataclass(frozen=True)
class Record:
    series: tuple[str, ...] = ()
    steps: tuple[AppliedStep, ...] = ()
    fingerprint: str = ""
    """A hash of everything that the steps were computed from."""
    own_fingerprint: str = ""
    """A hash of the workspace's own series alone, which no upgrade of patchkit changes."""
    left_out: tuple[tuple[str, str], ...] = ()
    """The series and name of each step that a partial stack lacks."""
    lock_tree_hash: str | None = None
    """The lock's tree, if `apply` knowingly built another one and left the lock as it was."""

    @property
    def partial(self) -> str | None:
        """A description of the stack, if it is a partial one."""
        if not self.left_out:
            return None
        names = [f"{series}:{step}" for series, step in self.left_out]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"a partial stack, without {', '.join(names[:3])}{more}"

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        if fields.pop("format") > FORMAT:
            raise BadInput("a newer patchkit wrote this snapshot", "upgrade patchkit.")
        steps = (AppliedStep(**step | {"paths": tuple(step["paths"])}) for step in fields["steps"])
        record = cls(**fields | {"series": tuple(fields["series"]), "steps": tuple(steps)})
        return replace(record, left_out=tuple((series, step) for series, step in record.left_out))
