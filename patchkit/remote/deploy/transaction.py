"""Carry out a planned deployment: stage, switch, restart, and go back if any of it fails."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from patchkit.errors import CheckFailed, PatchkitError
from patchkit.remote.deploy import disk
from patchkit.remote.deploy.flag_switch import FlagChange
from patchkit.remote.deploy.journal import Purpose, Replacement, SwitchJournal, changed_meanwhile
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.plan import Contents, FileChange
from patchkit.remote.deploy.service_plan import ServicePlan
from patchkit.remote.deploy.store import History, hash_of
from patchkit.remote.errors import as_error
from patchkit.remote.service import live
from patchkit.remote.service.live import LiveResult, LiveTest
from patchkit.remote.service.restart import restart
from patchkit.remote.service.settings import Service
from patchkit.remote.session import Session
from patchkit.remote.site import manifest, record


class DeploymentPlan(NamedTuple):
    """`history` is as it will be afterwards; its last deployment is the incoming one."""

    state: PackageState
    contents: Contents
    changes: Sequence[FileChange]
    history: History
    services: Sequence[ServicePlan]
    live_tests: Sequence[LiveTest]
    is_rollback: bool

    @property
    def to_restart(self) -> list[ServicePlan]:
        return [each for each in self.services if each.restarts]


class Restarted(NamedTuple):
    """`healthy`: a health address answered."""

    healthy: bool
    live: list[LiveResult]


class CarriedOut(NamedTuple):
    switch: str | None
    kept: str | None
    restarted: dict[str, Restarted]
    restart_seconds: float


def carry_out(
    session: Session, plan: DeploymentPlan, flag_changes: Sequence[FlagChange]
) -> CarriedOut:
    """Stage, switch and restart, and roll back on failure. Call with the lock held."""
    store = plan.state.store
    try:
        store.open_work()
        kept = _keep_drifted(plan)
        replacements = _stage(plan)
        session.require_connection()  # The last point at which Ctrl-C calls it off.
        purpose = Purpose(bool(plan.to_restart), plan.is_rollback)
        journal = SwitchJournal.begin(session.install, replacements, flag_changes, purpose)
    except (OSError, PatchkitError) as error:
        with suppress(OSError):
            store.tidy()
        raise _with_outcome(error, "nothing was changed") from error
    try:
        switch = journal.forward()
    except (OSError, PatchkitError) as error:
        _go_back(session, journal, error)
        _finish(plan, journal)
        raise _with_outcome(error, "the host is as it was") from error
    began = time.monotonic()
    restarted: dict[str, Restarted] = {}
    try:
        _restart_each(session, plan, restarted)
    except PatchkitError as failure:
        session.note("going back")
        _go_back(session, journal, failure)
        outcome = _restart_as_before(session, plan, plan.to_restart[: len(restarted) + 1])
        _finish(plan, journal)
        hint = "the log shows why. --no-restart switches the files and leaves the service alone."
        raise CheckFailed(f"{failure.message}\n{outcome}", failure.hint or hint) from failure
    seconds = time.monotonic() - began
    _finish(plan, journal)
    return CarriedOut(switch if plan.changes else None, kept, restarted, seconds)


def restart_alone(session: Session, plan: DeploymentPlan) -> dict[str, Restarted]:
    """Restart with no switch. If that fails or is cut short, `status` says so."""
    restarted: dict[str, Restarted] = {}
    session.require_connection()
    plan.state.store.mark_unchecked()
    _restart_each(session, plan, restarted)
    return restarted


def _restart_each(session: Session, plan: DeploymentPlan, restarted: dict[str, Restarted]) -> None:
    """One service at a time. Those that came up are in `restarted`, even if a later one fails."""
    for service in (each.service for each in plan.to_restart):
        session.note(f"restarting {service.name}, and waiting until it is up")
        try:
            healthy = restart(session, service)
            restarted[service.key] = Restarted(healthy, _test_live(session, plan, service))
        except Exception as error:  # Whatever it is, the caller must get to go back.
            raise as_error(error) from error
    if restarted:
        plan.state.store.clear_unchecked()


def _test_live(session: Session, plan: DeploymentPlan, service: Service) -> list[LiveResult]:
    if not (service.live_check and plan.live_tests):
        return []
    session.note("testing the running service")
    results = live.run_tests(session.install, service, plan.live_tests)
    for result in results:
        if result.status == "failed":
            raise CheckFailed(
                f"the live test of {result.series} failed: {result.detail}",
                f"`patchkit logs {session.name}` shows the service's log.",
            )
        if result.status == "undecided":
            session.warn(f"the live test of {result.series} is undecided: {result.detail}")
    return results


def _restart_as_before(
    session: Session, plan: DeploymentPlan, touched: Sequence[ServicePlan]
) -> str:
    """Restart on the previous files and flags, and say how that went."""
    problems, healthy = [], True
    undone = "The rollback was undone" if plan.is_rollback else "Rolled back"
    for each in touched:
        try:
            healthy &= restart(session, each.service, inspect=False)
        except Exception as error:
            problems.append(as_error(error).message)
    if problems:
        plan.state.store.mark_unchecked()
        return f"{undone}, but THE SERVICE MAY BE DOWN: " + "\n".join(problems)
    plan.state.store.clear_unchecked()
    what = "files and flags" if any(each.changes_flags for each in plan.services) else "files"
    state = "is up again" if healthy else "was restarted; no health check is set"
    return f"{undone}: the previous {what} are in place, and the service {state}."


def _go_back(session: Session, journal: SwitchJournal, cause: Exception) -> None:
    try:
        journal.back()
    except (OSError, PatchkitError) as error:
        raise CheckFailed(
            f"{as_error(cause).message}\nGoing back failed too: {as_error(error).message}",
            f"fix that; `patchkit status {session.name}` then finishes going back.",
        ) from error


def _finish(plan: DeploymentPlan, journal: SwitchJournal) -> None:
    with suppress(OSError):  # The next command would do the same.
        journal.close()
        plan.state.store.tidy()


def _with_outcome(error: Exception, outcome: str) -> PatchkitError:
    failure = as_error(error)
    return type(failure)(failure.message, f"{outcome}; {failure.hint}")


def _keep_drifted(plan: DeploymentPlan) -> str | None:
    package = plan.state.install.package
    drifted = {c.path: package / c.path for c in plan.changes if c.drifted and c.now}
    return str(plan.state.store.keep(drifted)) if drifted else None


def _stage(plan: DeploymentPlan) -> list[Replacement]:
    """Store what a rollback will need, and list every file that the switch replaces."""
    state = plan.state
    install, store = state.install, state.store
    deployment = plan.history.last
    deployed, needed = {}, [state.original_record]
    for path, file in deployment["files"].items() if deployment else ():
        deployed[path] = plan.contents.get(path, hash_of(file["new"]))
        needed += [deployed[path], plan.contents.get(path, hash_of(file["original"]))]
    store.put(data for data in needed if data is not None)
    replacements = []
    for change in plan.changes:
        target = install.package / change.path
        if manifest.file_hash(target) != change.now:
            raise changed_meanwhile(change.path)
        pyc = change.pyc(install.package)
        replacements.append(Replacement(target, change.data, change.rights, pyc))
    if install.record and state.original_record is not None:
        copy, rights = record.copy_beside(install.record), disk.Rights.of(install.record)
        rewritten = record.rewritten(state.original_record, deployed, copy)
        replacements.append(Replacement(copy, state.original_record if deployed else None, rights))
        replacements.append(Replacement(install.record, rewritten, rights))
        if deployment:
            deployment["original_record"] = manifest.sha256(state.original_record)
            deployment["record"] = manifest.sha256(rewritten)
    switched = time.time() if plan.changes else state.history.switched
    history = plan.history._replace(switched=switched)
    return [*replacements, Replacement(store.history_file, history.encode())]
