"""The operations push and rollback. A dry run takes the same path, and stops before it writes."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from patchkit.errors import CheckFailed, PatchkitError, Refused
from patchkit.remote.deploy import (
    base_check,
    deployment_status,
    lock,
    plan,
    preflight,
    recovery,
    service_plan,
    steps,
    transaction,
)
from patchkit.remote.deploy.base_check import Release
from patchkit.remote.deploy.disk import Rights
from patchkit.remote.deploy.messages import DeployRequest, DeployResult, Needs, ServiceResult
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.plan import Contents
from patchkit.remote.deploy.service_plan import ServicePlan
from patchkit.remote.deploy.store import HISTORY, DeployedFile, Deployment, History, now
from patchkit.remote.deploy.transaction import DeploymentPlan
from patchkit.remote.errors import indent
from patchkit.remote.redact import redact_flags
from patchkit.remote.service import systemd
from patchkit.remote.service.live import LiveTest
from patchkit.remote.session import Session
from patchkit.remote.site.manifest import Manifest


def place(session: Session) -> str:
    """An id of this environment on this machine, equal for two hosts that are units of one venv."""
    marks = [os.uname().nodename, str(os.geteuid()), str(session.install.package)]
    with suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt", "net")]
        return " ".join(marks)
    return os.urandom(8).hex()


def prepare(session: Session) -> None:
    """Read the package while the sender is still busy with its own tree."""
    PackageState(session.install).drift()


def needs(session: Session, release: Release) -> Needs:
    base_check.require_version(session, release["version"])
    recovery.require_settled(session)
    state = PackageState(session.install)
    have = Contents(state, {})
    missing = {
        content["sha256"]
        for path, file in release["files"].items()
        for content in (file["new"], file["original"])
        if content and have.find(path, content["sha256"]) is None
    }
    return Needs(sorted(missing), not base_check.is_same_base(state, release))


def push(
    session: Session,
    release: Release,
    contents: dict[str, bytes],
    manifest: Manifest | None,
    request: DeployRequest,
) -> DeployResult:
    with _locked_state(session, request) as state:
        base_check.check_base(session, state, release, manifest, request.force)
        base_check.check_receipt(session, release, request.require_gpu_receipt)
        if unrecorded := state.unrecorded():
            if not request.force and (staying := sorted({*unrecorded} - {*release["files"]})):
                raise Refused(
                    _lost_history(state, staying),
                    "nothing was changed, since this tree would leave them patched. Reinstall "
                    "with `pip install --force-reinstall --no-deps`, or first push the tree that "
                    "was deployed, or pass --force to leave them.",
                )
            session.warn(_lost_history(state, unrecorded))
        incoming = _deployment(state, release, request)
        history = state.history.without_scratch()
        if release["scratch"] and _effect(incoming) == _effect(state.current):
            history = state.history
        elif _effect(incoming) != _effect(history.last):
            history = history.with_added(incoming)
        tests = release["live_tests"]
        if not tests and any(service.live_check for service in request.services):
            session.warn("`live_check` is set, but no series of this tree has a smoke/live.py")
        return _deploy(session, state, history, request, sent=contents, tests=tests)


def rollback(session: Session, original: bool, request: DeployRequest) -> DeployResult:
    with _locked_state(session, request) as state:
        if unrecorded := state.unrecorded():
            raise Refused(
                _lost_history(state, unrecorded),
                "nothing was changed. `pip install --force-reinstall --no-deps` brings the "
                "original back. Or push the same tree again, and then roll back.",
            )
        if state.wiped:
            session.warn("SGLang was reinstalled since the last deployment, which wiped it")
        history = History([]) if original else _rollback_target(session, state, request)
        result = _deploy(session, state, history, request, is_rollback=True)
        if not history.last and not request.dry_run:
            drift = PackageState(session.install).drift()
            if listed := indent((f"{kind}: {path}" for path, kind in drift.items()), 10):
                session.warn(f"changes that are no part of a deployment remain\n{listed}")
        return result


def undo_scratch(session: Session, request: DeployRequest) -> DeployResult:
    with _locked_state(session, request) as state:
        return _deploy(session, state, state.history.without_scratch(), request, is_rollback=True)


@contextmanager
def _locked_state(session: Session, request: DeployRequest) -> Iterator[PackageState]:
    if request.dry_run:
        recovery.require_settled(session)
        yield PackageState(session.install)
        return
    plan.require_writable(session.install, [])
    with lock.locked(session.install, request.by):
        recovery.recover(session)
        yield PackageState(session.install)


def _lost_history(state: PackageState, paths: Sequence[str]) -> str:
    return (
        f"its SGLang was patched by a deployment whose history, {state.install.state}, is lost; "
        f"these files are not the originals\n{indent(paths, 10)}"
    )


def _rollback_target(session: Session, state: PackageState, request: DeployRequest) -> History:
    """One deployment back, unless this very command has got there already."""
    if session.completed_rollback:  # Whoever repeats a command does not mean to go back twice.
        if request.services and request.restart is not False and state.store.unchecked.exists():
            return state.history
        raise Refused(
            "the last rollback is now complete, and nothing more was done",
            f"see `patchkit status {session.name}`. Roll back again to go further.",
        )
    # Hosts that share their files, as over NFS, go back with the first of them.
    session.first_history = session.first_history or state.history
    return _one_back(state) if session.first_history == state.history else state.history


def _one_back(state: PackageState) -> History:
    earlier = state.history.deployments[:-1]
    if state.history.trimmed and not earlier:
        problem = f"the history holds {HISTORY} deployments, and the one before this is forgotten"
    elif earlier and earlier[-1]["version"] != state.install.version:
        problem = "the deployment before this one was for another release"
    else:
        return state.history._replace(deployments=earlier)
    raise Refused(problem, "`rollback --original` goes back to what was installed.")


def _effect(deployment: Deployment | None) -> Any:
    """A deployment's files and flags: all of it that matters to the service."""
    files, flags = (deployment["files"], deployment["flags"]) if deployment else ({}, {})
    return {path: (file["new"], file["original"]) for path, file in files.items()}, flags


def _deployment(state: PackageState, release: Release, request: DeployRequest) -> Deployment:
    files: dict[str, DeployedFile] = {}
    for path, file in release["files"].items():
        target = state.install.package / path
        rights = list(Rights.of(target)) if file["original"] and target.is_file() else None
        rights = state.files[path]["rights"] if path in state.files else rights
        files[path] = {"new": file["new"], "original": file["original"], "rights": rights}
    when = now()
    return Deployment(
        version=release["version"],
        tree=release["tree"],
        tree_hash=release["tree_hash"],
        series=release["series"],
        steps=steps.attributed(release["steps"], state, request.by, when),
        enabled_by=release["enabled_by"],
        flags=service_plan.flags_after_push(state, request.services),
        scratch=release["scratch"],
        when=when,
        by=request.by,
        files=files,
        original_record=None,
        record=None,
    )


def _deploy(
    session: Session,
    state: PackageState,
    history: History,
    request: DeployRequest,
    *,
    sent: Mapping[str, bytes] | None = None,
    tests: Sequence[LiveTest] = (),
    is_rollback: bool = False,
) -> DeployResult:
    """Make `history` the host's, with the files and flags of its last deployment."""
    incoming, contents = history.last, Contents(state, sent or {})
    changes = plan.changes_to(state, incoming["files"] if incoming else {}, contents)
    if not request.force:
        plan.refuse_drift(session, changes, contents)
    is_new = history.deployments != state.history.deployments
    lost = steps.taken_off(state, incoming, contents, request.by) if is_new else []
    protect = request.protect and not request.force
    steps.announce(session, lost, request.by, protect=protect, is_rollback=is_rollback)
    flags = incoming["flags"] if incoming else {}
    services = service_plan.plan_services(state, flags, request, files_change=bool(changes))
    for each in services:
        if not each.is_named and each.old_flags != each.new_flags:
            session.warn(
                f"this also changes the flags of {each.service.key}, which is not restarted: from "
                f"{_listed(each.old_flags)} to {_listed(each.new_flags)}"
            )
    planned = DeploymentPlan(state, contents, changes, history, services, tests, is_rollback)
    result = DeployResult(
        outcome="unchanged",
        package=str(state.install.package),
        series=incoming["series"] if incoming else [],
        scratch=bool(incoming and incoming["scratch"]),
        files={change.path: change.action for change in changes},
        taken_off=lost,
        switch=None,
        kept=None,
        old_servers=[],
        seconds={},
        services={
            each.service.key: _check_service(session, planned, each, request)
            for each in services
            if each.is_named
        },
    )
    switches = is_new or bool(changes) or any(each.changes_flags for each in services)
    if switches or planned.to_restart:
        flag_changes, result["seconds"] = preflight.check_tree(session, planned, request)
        result["outcome"] = "planned" if request.dry_run else "done"
        if switches and not request.dry_run:
            _add_to(result, transaction.carry_out(session, planned, flag_changes))
        elif not request.dry_run:
            _add_to(result, _restart_alone(session, planned, request))
    elif request.services and request.restart is None and not request.dry_run:
        state.store.clear_unchecked()  # Every service has now been seen to be up.
    result["old_servers"] = deployment_status.old_servers(
        state.install, all_of_them=request.dry_run and bool(changes)
    )
    return result


def _listed(flags: Sequence[str]) -> str:
    return shlex.join(redact_flags(flags)) or "its own"


def _check_service(
    session: Session, planned: DeploymentPlan, each: ServicePlan, request: DeployRequest
) -> ServiceResult:
    service = each.service
    preflight.check_service(session, planned, each)
    insist = not (request.force or planned.is_rollback)
    asks = each.restarts or request.dry_run
    return ServiceResult(
        restart=each.restarts,
        healthy=None,
        stopped=bool(service.unit and not each.running and systemd.show(service.unit).is_down),
        health=preflight.try_health(session, each, insist=insist) if asks else None,
        flags=redact_flags(each.new_flags),
        flags_before=redact_flags(each.old_flags),
        live=[],
    )


def _add_to(result: DeployResult, done: transaction.CarriedOut) -> None:
    result["switch"], result["kept"] = done.switch, done.kept
    result["seconds"]["restart"] = done.restart_seconds
    for key, restarted in done.restarted.items():
        result["services"][key]["healthy"] = restarted.healthy or None
        result["services"][key]["live"] = restarted.live


def _restart_alone(
    session: Session, planned: DeploymentPlan, request: DeployRequest
) -> transaction.CarriedOut:
    """Restart on files and flags that are in place already."""
    state, began = planned.state, time.monotonic()
    try:
        restarted = transaction.restart_alone(session, planned)
    except PatchkitError as failure:
        outcome = "No file was changed."
        # A deployment that this service has never run gets the way back that its push would have.
        if not planned.is_rollback and any(each.is_behind for each in planned.to_restart):
            outcome = _go_back(session, state, request)
        raise CheckFailed(
            f"{failure.message}\n{outcome}", failure.hint or "the log shows why."
        ) from failure
    return transaction.CarriedOut(None, None, restarted, time.monotonic() - began)


def _go_back(session: Session, state: PackageState, request: DeployRequest) -> str:
    if not state.current:
        return "There is nothing to go back to."
    try:
        _deploy(session, state, _one_back(state), request._replace(restart=None), is_rollback=True)
    except PatchkitError as failure:
        return f"Rolling back failed too: {failure.message}"
    return "Rolled back."
