"""Tell which push is the latest among several hosts, so that a rollback undoes only that one."""

from collections.abc import Sequence
from typing import NamedTuple


class Standing(NamedTuple):
    """What a host has. `pushes` are those in its history, the latest last.

    `age` is that of the latest in seconds, by the host's own clock: hosts' clocks need not agree.
    `just_undone` is a push whose interrupted rollback this command has completed.
    """

    pushes: list[str]
    age: float
    just_undone: str | None
    package: str
    series: list[str]
    scratch: bool
    # A push that failed there and went back, with its age.
    failed: tuple[str, float] | None = None


def to_undo(hosts: Sequence[Standing]) -> str | None:
    """The latest push that one of the hosts still has."""
    for host in hosts:
        # Whoever repeats a command does not mean to go back twice.
        if host.just_undone is not None:
            return host.just_undone
    deployed = [host for host in hosts if host.pushes]

    def is_superseded(push: str) -> bool:
        return any(push in host.pushes and push != host.pushes[-1] for host in deployed)

    latest = min(deployed, key=lambda h: (is_superseded(h.pushes[-1]), h.age), default=None)
    return latest.pushes[-1] if latest else None


def has_failed_since(push: str | None, hosts: Sequence[Standing]) -> bool:
    """Whether a later push was tried, and no host kept it."""
    ages = [host.age for host in hosts if host.pushes[-1:] == [push]]
    failures = [host.failed for host in hosts if host.failed]
    return bool(ages) and any(name not in (push, "") and age < min(ages) for name, age in failures)
