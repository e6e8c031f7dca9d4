"""Which of the host's steps a deployment takes off, and who deployed them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypedDict

from patchkit.errors import Refused
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.plan import Contents
from patchkit.remote.deploy.store import DeployedStep, Deployment, OfferedStep, hash_of
from patchkit.remote.errors import indent
from patchkit.remote.session import Session


class TakenOff(TypedDict):
    """`replaced`: the incoming tree has another step of that name.

    `step` is None where the host's history does not list steps.
    """

    series: str
    step: str | None
    paths: list[str]
    by: str
    when: str
    replaced: bool


def attributed(
    offered: Sequence[OfferedStep], state: PackageState, by: str, when: str
) -> list[DeployedStep]:
    """Add who deployed each step and when. One that the host already has keeps its first entry."""
    outgoing = filter(None, (state.current, state.history.without_scratch().last))
    known = {s["digest"]: (s["by"], s["when"]) for old in outgoing for s in old["steps"] or ()}
    steps = []
    for step in offered:
        first_by, first_when = known.get(step["digest"], (by, when))
        steps.append(DeployedStep(**step, by=first_by, when=first_when))
    return steps


def taken_off(
    state: PackageState, incoming: Deployment | None, contents: Contents, by: str
) -> list[TakenOff]:
    """The deployed steps that `incoming` lacks. Steps are compared by their lines, not by name."""
    lasting = state.history.without_scratch().last
    outgoing = [state.current] if state.current else []
    if state.current and state.current["scratch"]:
        # One's own scratch deployment is meant to be replaced.
        outgoing = [] if is_same_person(state.current["by"], by) else outgoing
        outgoing += [lasting] if lasting else []
    found = (entry for old in outgoing for entry in _lacking(old, incoming, contents))
    return list({(entry["series"], entry["step"]): entry for entry in found}.values())


def announce(
    session: Session, lost: Sequence[TakenOff], by: str, *, protect: bool, is_rollback: bool
) -> None:
    """Warn of the `lost` steps, or refuse if `protect` is set and someone else deployed one."""
    foreign = [entry for entry in lost if not is_same_person(entry["by"], by)]
    if protect and foreign:
        raise Refused(
            f"it is protected, and this would take off what others deployed\n{_listed(foreign)}",
            "nothing was changed. Bring their steps into this workspace, or pass --force.",
        )
    if is_rollback and foreign:
        session.warn(f"this takes off what others deployed\n{_listed(foreign)}")
    elif lost and not is_rollback:
        session.warn(
            f"this tree takes off\n{_listed(lost)}\n"
            f"  `patchkit rollback {session.name}` brings that back."
        )


def is_same_person(one: str, other: str) -> bool:
    """The Ansible role signs as `ansible (USER@MACHINE)`."""
    return len({name.removeprefix("ansible (").removesuffix(")") for name in (one, other)}) == 1


def _lacking(old: Deployment, new: Deployment | None, contents: Contents) -> Iterator[TakenOff]:
    files = new["files"] if new else {}
    changed = {
        path
        for path, file in old["files"].items()
        if path not in files or files[path]["new"] != file["new"]
    }
    if old["steps"] is None or (new and new["steps"] is None):
        changed = {path for path in changed if _loses_lines(path, old, new, contents)}
    if old["steps"] is None and changed:
        gone = [name for name in old["series"] if not new or name not in new["series"]]
        yield TakenOff(
            series=", ".join(gone or old["series"]),
            step=None,
            paths=sorted(changed),
            by=old["by"],
            when=old["when"],
            replaced=False,
        )
    steps = (new and new["steps"]) or []
    digests, names = {s["digest"] for s in steps}, {(s["series"], s["name"]) for s in steps}
    for step in old["steps"] or ():
        # Steps that were merged or split are all still there if their files are the same.
        if step["digest"] not in digests and changed.intersection(step["paths"]):
            yield TakenOff(
                series=step["series"],
                step=step["name"],
                paths=step["paths"],
                by=step["by"],
                when=step["when"],
                replaced=(step["series"], step["name"]) in names,
            )


def _loses_lines(path: str, old: Deployment, new: Deployment | None, contents: Contents) -> bool:
    """Whether `new` lacks a line that `old` added to the file, or has one that `old` removed."""
    file = old["files"][path]
    if not new or path not in new["files"]:
        return True
    digests = map(hash_of, (file["original"], file["new"], new["files"][path]["new"]))
    original, deployed, incoming = (
        set(((digest and contents.find(path, digest)) or b"").splitlines()) for digest in digests
    )
    return bool((deployed - original - incoming) or (original - deployed) & incoming)


def _listed(lost: Sequence[TakenOff]) -> str:
    def line(entry: TakenOff) -> str:
        if entry["step"] is None:
            what = f"changes of {entry['series']} to {', '.join(entry['paths'][:5])}"
        else:
            what = (
                f'step "{entry["step"]}" of {entry["series"]}' if entry["series"] else entry["step"]
            )
        other = "; this tree has another version of it" * entry["replaced"]
        return f"{what}, which {entry['by']} deployed at {entry['when']}{other}"

    return indent(map(line, lost), len(lost))
