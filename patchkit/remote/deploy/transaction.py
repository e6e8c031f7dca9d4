"""Carry out a planned deployment: stage, switch, restart, and go back if any of it fails."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from patchkit.errors import CheckFailed, PatchkitError
from patchkit.remote.deploy import disk
from patchkit.remote.deploy.journal import Journal, Purpose, Replacement, changed_meanwhile
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.plan import Change, Contents
from patchkit.remote.deploy.store import History, Store, hash_of
from patchkit.remote.errors import as_error
from patchkit.remote.package import manifest, record
from patchkit.remote.service.control import Service
from patchkit.remote.session import Session


class Plan(NamedTuple):
    """`history` is as it will be afterwards; its last deployment is the incoming one."""

    state: PackageState
    contents: Contents
    changes: Sequence[Change]
    history: History
    service: Service | None
    is_rollback: bool


class Done(NamedTuple):
    switch: str
    kept: str | None
    restart_seconds: float


def carry_out(session: Session, plan: Plan) -> Done:
    """Call with the lock held."""
    store = plan.state.store
    try:
        store.open_work()
        kept = _keep_drifted(plan)
        replacements = _stage(plan)
        session.require_connection()  # The last point at which Ctrl-C calls it off.
        purpose = Purpose(plan.service is not None, plan.is_rollback)
        journal = Journal.begin(session.install, replacements, purpose)
    except (OSError, PatchkitError) as error:
        with suppress(OSError):
            store.tidy()
        raise _noting(error, "nothing was changed") from error
    try:
        switch = journal.forward()
    except (OSError, PatchkitError) as error:
        _go_back(session, journal, error)
        _finish(plan, journal)
        raise _noting(error, "the host is as it was") from error
    began = time.monotonic()
    if plan.service:
        _restart(session, plan, plan.service, journal)
    seconds = time.monotonic() - began
    _finish(plan, journal)
    return Done(switch, kept, seconds)


def _restart(session: Session, plan: Plan, service: Service, journal: Journal) -> None:
    session.note(
        "restarting the service" + (", and waiting for its health" if service.health else "")
    )
    try:
        restart(session, service)
    except PatchkitError as failure:
        session.note("going back")
        _go_back(session, journal, failure)
        try:
            restart(session, service)
            state = "is up again" if service.health else "was restarted; no health check is set"
            outcome = f"Rolled back: the previous files are in place, and the service {state}."
        except PatchkitError as again:
            plan.state.store.mark_unchecked()
            outcome = f"Rolled back, but THE SERVICE MAY BE DOWN: {again.message}"
        _finish(plan, journal)
        raise CheckFailed(
            f"{failure.message}\n{outcome}",
            "the log shows why. --no-restart switches the files and leaves the service alone.",
        ) from failure


def restart(session: Session, service: Service) -> None:
    try:
        service.restart_and_wait(session.install)
    except Exception as error:  # Whatever it is, the caller must get to go back.
        raise as_error(error) from error
    with suppress(OSError):
        disk.remove(Store(session.install).unchecked)


def _go_back(session: Session, journal: Journal, cause: Exception) -> None:
    try:
        journal.back()
    except OSError as error:
        raise CheckFailed(
            f"{as_error(cause).message}\nGoing back failed too: {as_error(error).message}",
            f"mend that; `patchkit status {session.name}` then finishes going back.",
        ) from error


def _finish(plan: Plan, journal: Journal) -> None:
    with suppress(OSError):  # The next command would do the same.
        journal.close()
        plan.state.store.tidy()


def _noting(error: Exception, outcome: str) -> PatchkitError:
    failure = as_error(error)
    return type(failure)(failure.message, f"{outcome}; {failure.hint}")


def _keep_drifted(plan: Plan) -> str | None:
    package = plan.state.install.package
    drifted = {c.path: package / c.path for c in plan.changes if c.drifted and c.now}
    return str(plan.state.store.keep(drifted)) if drifted else None


def _stage(plan: Plan) -> list[Replacement]:
    """Store what a rollback will need, and list every file that the switch replaces."""
    state = plan.state
    install, store = state.install, state.store
    deployment = plan.history.deployments[-1] if plan.history.deployments else None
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
        rewritten = record.rewritten(state.original_record, deployed)
        replacements.append(Replacement(install.record, rewritten, disk.Rights.of(install.record)))
        if deployment:
            deployment["original_record"] = manifest.sha256(state.original_record)
            deployment["record"] = manifest.sha256(rewritten)
    switched = time.time() if plan.changes else state.history.switched
    history = plan.history._replace(switched=switched)
    return [*replacements, Replacement(store.history_file, history.encode())]
