"""Run the series on the new release, in memory, up to the first conflict."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from patchkit.diffs import AlreadyApplied, apply_diff
from patchkit.errors import BadInput, DoesNotFit
from patchkit.files import Changes, Files, Overlay
from patchkit.series import Outcome, Plan, StepResult, run_step
from patchkit.workflows.upgrade.carrying import Carried, carry, with_clashes_aside
from patchkit.workflows.upgrade.following import Follower


@dataclass(frozen=True)
class Replayed:
    """What one step did in the old release, and what it becomes in the new one."""

    old: StepResult
    outcome: str
    carried: Carried = field(default_factory=Carried)
    variant: str | None = None
    needs_variant: bool = False
    is_assumed: bool = False
    """It counts as upstream only because it had nothing to do in the old release."""

    @property
    def key(self) -> str:
        return key_of(self.old)


def key_of(result: StepResult) -> str:
    return f"{result.series.name}: {result.step.name}"


def variant_name(version: str) -> str:
    return re.sub(r"[^\w.+-]", "-", version)[:80]


def replay(old: Plan, new: Files, version: str, resolutions: Mapping[str, str]) -> list[Replayed]:
    """Every step, or those through the first whose conflicts have no resolution yet."""
    old_tree, new_tree, steps = Overlay(old.tree.base), Overlay(new), []
    for result in old.results:
        resolution = resolutions.get(key_of(result))
        steps.append(_replay_step(result, old_tree, new_tree, version, resolution))
        if steps[-1].carried.conflicts:
            break
        old_tree.update(result.changes)
        new_tree.update(steps[-1].carried.changes)
    return steps


def _replay_step(
    old: StepResult, old_tree: Overlay, new_tree: Overlay, version: str, resolution: str | None
) -> Replayed:
    direct = run_step(old.series, old.step, new_tree)

    def as_variant(outcome: str, carried: Carried) -> Replayed:
        stored = not direct.error and direct.changes == carried.changes
        variant = direct.variant if stored else None if carried.conflicts else variant_name(version)
        return Replayed(old, outcome, carried, variant, not stored)

    if resolution is not None and (resolved := _resolved(resolution, new_tree)) is not None:
        resolved = _without_emptied_files(resolved, old, direct, old_tree, new_tree)
        return as_variant("resolved", Carried(resolved))
    if direct.error and (isinstance(direct.error, BadInput) or old.outcome is Outcome.NOT_NEEDED):
        raise type(direct.error)(
            f"{old} does not fit sglang {version}\n  {direct.error.message}",
            direct.error.hint or "give the step a variant for that release, or an `unless`.",
        )
    outcome = "fits" if direct.outcome is Outcome.APPLIED else str(direct.outcome)
    as_it_is = Replayed(old, outcome, Carried(direct.changes), direct.variant)
    labels = f"sglang {version}", key_of(old)
    if old.outcome is Outcome.UPSTREAM and direct.changes and _may_be_misplaced(direct, version):
        # The old release had the change already. Either upstream has reverted it, or the diff
        # now fits code that only looks the same: carrying it back to the old release tells which.
        back = carry(direct.changes, new_tree, old_tree, labels)
        if not back.conflicts:
            return as_variant(str(Outcome.UPSTREAM), Carried()) if back.changes else as_it_is
        doubt = "the step had nothing to do in the old release, and fits here: is it needed again?"
        carried = carry(direct.changes, new_tree, new_tree, labels, doubt=doubt)
    elif not direct.error and not (old.changes and _may_be_misplaced(direct, version)):
        carried = with_clashes_aside(as_it_is.carried, new_tree, Overlay(old_tree, old.changes))
    else:
        carried = carry(old.changes, old_tree, new_tree, labels)
    if not direct.error and _agrees(direct.changes, carried):
        return as_it_is
    if carried.conflicts:
        return as_variant("conflict", carried)
    merged = as_variant("merged" if carried.changes else str(Outcome.UPSTREAM), carried)
    return replace(merged, is_assumed=not old.changes)


def _without_emptied_files(
    resolved: Changes, old: StepResult, direct: StepResult, old_tree: Files, new_tree: Files
) -> Changes:
    """If the user kept the side of a conflict that has no file, an empty one is left: drop it."""
    changes = dict(resolved)
    if not (empty := {path for path, file in resolved.items() if file and not file.data.strip()}):
        return changes
    # A step that did nothing before is in conflict over all that it would do now.
    follower = Follower(old_tree if old.changes else new_tree, new_tree)
    for path, after in (old.changes or direct.changes).items():
        was = old_tree.get(path) if old.changes else after or new_tree.get(path)
        if not (was and was.data.strip()):
            continue
        if path in empty and new_tree.get(path) is None:
            del changes[path]
        elif after is None and (home := follower.file(path)) and home in empty:
            changes[home] = None
    return changes


def _agrees(fitted: Changes, carried: Carried) -> bool:
    """Whether applying the step directly gives what merging it does.

    A diff can fit in the wrong place: on a copy of code that has changed or moved.
    """
    return not carried.conflicts and fitted == carried.changes


def _may_be_misplaced(result: StepResult, version: str) -> bool:
    """Whether the step is a diff made for another release, which alone can fit the wrong place."""
    action = next((a for a in result.step.actions if a.variant == result.variant), None)
    if result.outcome is Outcome.NOT_NEEDED or action is None or action.diff is None:
        return False
    return (result.variant or "").rstrip("+") != variant_name(version)


def _resolved(diff: str, tree: Files) -> Changes | None:
    """Apply a stored resolution. None if earlier steps were edited so that it no longer fits."""
    scratch = Overlay(tree)
    try:
        if diff:
            apply_diff(diff.encode("latin-1"), scratch)
    except AlreadyApplied:
        return {}
    except DoesNotFit:
        return None
    return scratch.changes
