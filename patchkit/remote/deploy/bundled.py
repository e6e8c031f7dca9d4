"""The entry point of a bundle: push's options on standard input, one line of JSON out."""

from __future__ import annotations

import json
import signal
import sys
import zipfile
from typing import Any

from patchkit.errors import BadInput
from patchkit.remote.deploy import operations, recovery
from patchkit.remote.deploy.base_check import Release
from patchkit.remote.deploy.messages import DeployRequest, for_host
from patchkit.remote.errors import as_error
from patchkit.remote.redact import printable
from patchkit.remote.service.settings import flags_problem
from patchkit.remote.session import Session
from patchkit.remote.values import parse

FORMAT = 1
DOCUMENT = "bundle.json"
CONTENTS = "contents/"


def _push(
    session: Session, document: dict[str, Any], contents: dict[str, bytes], given: dict[str, Any]
) -> dict[str, Any]:
    request = parse(DeployRequest, given)
    for service in request.services:
        if problem := flags_problem(service.flags):
            raise BadInput(f"patchkit_flags {problem}", "write each flag and value as one item.")
    release = parse(Release, document["release"])
    result = operations.push(session, release, contents, document["manifest"], request)
    return for_host(result, next(iter(request.services), None))


def main() -> None:
    signal.signal(signal.SIGHUP, lambda *_: None)
    request = json.load(sys.stdin)
    session = Session(lambda kind, value: None)
    session.name = request.pop("name")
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
    print("", json.dumps({**result, "warnings": list(map(printable, session.warnings))}), sep="\n")
