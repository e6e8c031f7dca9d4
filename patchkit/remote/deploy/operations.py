"""The operations push and rollback. A dry run takes the same path, and stops before it writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from patchkit.errors import CheckFailed, PatchkitError, Refused
from patchkit.remote.deploy import (
    compatibility,
    deployment_status,
    disk,
    lock,
    plan,
    preflight,
    recovery,
    transaction,
)
from patchkit.remote.deploy.compatibility import Release
from patchkit.remote.deploy.disk import Rights
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.plan import Contents
from patchkit.remote.deploy.store import HISTORY, DeployedFile, Deployment, History, now
from patchkit.remote.deploy.transaction import Plan
from patchkit.remote.errors import indent
from patchkit.remote.package.manifest import Manifest
from patchkit.remote.service.control import Service
from patchkit.remote.session import Session


class Options(NamedTuple):
    by: str
    service: dict[str, Any] | None = None
    restart: bool = True
    force: bool = False
    dry_run: bool = False
    require_gpu_receipt: bool = False


def prepare(session: Session) -> None:
    """Read the package while the sender is still busy with its own tree."""
    PackageState(session.install).drift()


def needs(session: Session, release: Release) -> dict[str, Any]:
    """What `push` must be given: contents by hash, and perhaps the base's manifest."""
    compatibility.require_version(session, release["version"])
    recovery.require_settled(session)
    state = PackageState(session.install)
    have = Contents(state, {})
    missing = {
        content["sha256"]
        for path, file in release["files"].items()
        for content in (file["new"], file["original"])
        if content and have.find(path, content["sha256"]) is None
    }
    return {"contents": sorted(missing), "manifest": not compatibility.is_same_base(state, release)}


def push(
    session: Session,
    release: Release,
    contents: dict[str, bytes],
    manifest: Manifest | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    chosen = Options(**options)
    with _state(session, chosen) as state:
        compatibility.check_base(session, state, release, manifest, chosen.force)
        compatibility.check_receipt(session, release, chosen.require_gpu_receipt)
        compatibility.check_series(session, state, release)
        history = state.history
        if _sides(release["files"]) != _sides(state.files):
            history = history.with_added(_deployment(state, release, chosen.by))
        result = _deploy(session, state, history, contents, chosen, is_rollback=False)
        if result["outcome"] == "unchanged" and (service := _owed_restart(state, chosen)):
            result |= _finish_restart(session, state, service, chosen, may_go_back=True)
        return result


def rollback(session: Session, original: bool, options: dict[str, Any]) -> dict[str, Any]:
    chosen = Options(**options)
    with _state(session, chosen) as state:
        if state.wiped:
            session.warn("SGLang was reinstalled since the last deployment, which wiped it")
        owed = _owed_restart(state, chosen)
        if original or not session.completed_rollback:
            history = History([]) if original else _one_back(state)
        elif owed:  # Whoever repeats an interrupted command does not mean to go back twice.
            history = state.history
        else:
            raise Refused(
                "the last rollback is now complete, and nothing more was done",
                f"see `patchkit status {session.name}`. Roll back again to go further.",
            )
        result = _deploy(session, state, history, {}, chosen, is_rollback=True)
        if result["outcome"] == "unchanged" and owed:
            result |= _finish_restart(session, state, owed, chosen, may_go_back=False)
        if original and not chosen.dry_run and (drift := PackageState(session.install).drift()):
            listed = indent((f"{kind}: {path}" for path, kind in drift.items()), 10)
            session.warn(f"changes that patchkit did not make remain\n{listed}")
        return result


@contextmanager
def _state(session: Session, options: Options) -> Iterator[PackageState]:
    if options.dry_run:
        recovery.require_settled(session)
        yield PackageState(session.install)
        return
    plan.require_writable(session.install, [])
    with lock.locked(session.install, options.by):
        recovery.recover(session)
        yield PackageState(session.install)


def _one_back(state: PackageState) -> History:
    earlier = state.history.deployments[:-1]
    if state.history.trimmed and not earlier:
        problem = f"the history holds {HISTORY} deployments, and the one before this is forgotten"
    elif earlier and earlier[-1]["version"] != state.install.version:
        problem = "the deployment before this one was for another release"
    else:
        return state.history._replace(deployments=earlier)
    raise Refused(problem, "`rollback --original` goes back to what was installed.")


def _sides(files: Mapping[str, DeployedFile]) -> dict[str, Any]:
    return {path: (file["new"], file["original"]) for path, file in files.items()}


def _deployment(state: PackageState, release: Release, by: str) -> Deployment:
    files: dict[str, DeployedFile] = {}
    for path, file in release["files"].items():
        target = state.install.package / path
        rights = list(Rights.of(target)) if file["original"] and target.is_file() else None
        rights = state.files[path]["rights"] if path in state.files else rights
        files[path] = {"new": file["new"], "original": file["original"], "rights": rights}
    return Deployment(
        version=release["version"],
        tree=release["tree"],
        series=release["series"],
        enabled_by=release["enabled_by"],
        when=now(),
        by=by,
        files=files,
        original_record=None,
        record=None,
    )


def _deploy(
    session: Session,
    state: PackageState,
    history: History,
    sent: Mapping[str, bytes],
    options: Options,
    *,
    is_rollback: bool,
) -> dict[str, Any]:
    incoming = history.deployments[-1] if history.deployments else None
    contents = Contents(state, sent)
    changes = plan.changes_to(state, incoming["files"] if incoming else {}, contents)
    if not options.force:
        plan.refuse_drift(session, changes, contents)
    service = Service(**options.service) if options.service else None
    restarts = service if changes and options.restart else None
    result: dict[str, Any] = {
        "outcome": "unchanged",
        "package": str(state.install.package),
        "series": incoming["series"] if incoming else [],
        "files": {change.path: change.action for change in changes},
        "restart": restarts is not None,
        "healthy": None,
        "switch": None,
        "kept": None,
        "seconds": {},
    }
    in_use = preflight.flags_in_use(session, service, incoming["enabled_by"] if incoming else {})
    if changes or history.deployments != state.history.deployments:
        planned = Plan(state, contents, changes, history, restarts, is_rollback)
        result["seconds"] = preflight.check(session, planned, in_use)
        result["outcome"] = "planned"
        if not options.dry_run:
            done = transaction.carry_out(session, planned)
            result.update(outcome="done", switch=done.switch if changes else None, kept=done.kept)
            result["healthy"] = True if restarts and restarts.health else None
            result["seconds"]["restart"] = done.restart_seconds
    result["old_servers"] = deployment_status.old_servers(
        state.install, all_of_them=result["outcome"] == "planned"
    )
    return result


def _owed_restart(state: PackageState, options: Options) -> Service | None:
    """The service, if it was not seen to come up after its last restart, and is not up now."""
    if not (options.service and options.restart and state.store.unchecked.exists()):
        return None
    service = Service(**options.service)
    # A server that has started since may be one more turn of a crash loop.
    if deployment_status.is_unchecked(state) or not service.is_healthy():
        return service
    if not options.dry_run:
        disk.remove(state.store.unchecked)
    return None


def _finish_restart(
    session: Session, state: PackageState, service: Service, options: Options, *, may_go_back: bool
) -> dict[str, Any]:
    """Restart on files that are in place already."""
    planned = Plan(state, Contents(state, {}), [], state.history, service, False)
    preflight.check(session, planned, preflight.flags_in_use(session, service, {}))
    if options.dry_run:
        return {"outcome": "planned", "restart": True}
    try:
        transaction.restart(session, service)
    except PatchkitError as failure:
        outcome = _go_back(session, state, options) if may_go_back else "No file was changed."
        raise CheckFailed(f"{failure.message}\n{outcome}", "the log shows why.") from failure
    healthy = True if service.health else None
    old = deployment_status.old_servers(state.install)
    return {"outcome": "done", "restart": True, "healthy": healthy, "old_servers": old}


def _go_back(session: Session, state: PackageState, options: Options) -> str:
    try:
        back = _deploy(session, state, _one_back(state), {}, options, is_rollback=True)
    except PatchkitError as failure:
        return f"Not rolled back: {failure.message}"
    return "Rolled back." if back["files"] else "There is nothing to go back to."
