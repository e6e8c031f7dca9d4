"""The entry point of a bundle: Ansible's variables on standard input, one line of JSON out."""

import json
import signal
import sys
import zipfile
from typing import Any

from patchkit.errors import BadInput
from patchkit.remote.deploy import operations, phases, recovery
from patchkit.remote.deploy.base_check import Release
from patchkit.remote.deploy.messages import DeployRequest
from patchkit.remote.errors import as_error
from patchkit.remote.host_settings import (
    TRANSPORT_KEYS,
    BadSetting,
    HostSettings,
    from_ansible,
    read_settings,
)
from patchkit.remote.redact import mask_known, printable
from patchkit.remote.session import Session
from patchkit.remote.values import parse

DOCUMENT = "bundle.json"
CONTENTS = "contents/"


def _request(given: dict[str, Any]) -> DeployRequest:
    try:
        keys = from_ansible(given["variables"])
        force, always_restart = keys.pop("force", False), keys.pop("always_restart", False)
        no_restart = keys.pop("no_restart", False)
        own = {key: value for key, value in keys.items() if key not in TRANSPORT_KEYS}
        host = HostSettings(given["name"], **read_settings(own))
        service = host.service_settings()
        if always_restart and (no_restart or not (service and service.can_restart)):
            raise BadSetting(
                "needs something to restart",
                "add `service`, and no `no_restart`.",
                "always_restart",
            )
    except BadSetting as bad:
        name = bad.key if bad.key.lower().startswith("patchkit") else f"patchkit_{bad.key}"
        raise BadInput(f"{name} {bad.problem}", bad.hint) from None
    return DeployRequest(
        by=given["by"],
        push=given["push"],
        configured=(host.name,),
        services=(service,) if service else (),
        restart=False if no_restart else bool(always_restart) or None,
        force=bool(force),
        dry_run=given["dry_run"],
        require_gpu_receipt=host.require_gpu_receipt,
        protect=host.protect,
        env=host.env,
    )


def _push(
    session: Session, document: dict[str, Any], contents: dict[str, bytes], given: dict[str, Any]
) -> dict[str, Any]:
    request = _request(given)
    release = parse(Release, document["release"])
    result = operations.prepare_push(session, release, contents, document["manifest"], request)
    if result.outcome == "prepared":
        result = phases.carry_out(lambda phase: phase(session))
    return result.for_host(next(iter(request.services), None))


def main() -> None:
    signal.signal(signal.SIGHUP, lambda *_: None)
    request = json.load(sys.stdin)
    session = Session(lambda kind, value: None)
    session.name = request["name"]
    result: dict[str, Any]
    try:
        with zipfile.ZipFile(sys.argv[0]) as archive:
            document = json.loads(archive.read(DOCUMENT))
            names = [name for name in archive.namelist() if name.startswith(CONTENTS)]
            contents = {name[len(CONTENTS) :]: archive.read(name) for name in names}
        if session.install.has_leftovers():
            recovery.recover_if_idle(session)
        result = _push(session, document, contents, request)
    except Exception as error:
        failure = as_error(error)
        result = {"outcome": "failed", "error": printable(failure.message), "hint": failure.hint}
    result["warnings"] = list(map(printable, session.warnings))
    print("", mask_known(json.dumps(result)), sep="\n")
