"""Is the host's SGLang the one that the tree was built on, and was the tree shown to run there?"""

from __future__ import annotations

import os
import shutil
from typing import TypedDict

from . import manifest
from .failure import Refusal, indent
from .manifest import Manifest
from .session import Session
from .standing import Standing
from .store import DeployedFile


class Release(TypedDict):
    """A tree as it is offered to a host. `base` is the summary of its pristine base."""

    version: str
    base: str
    tree: str
    series: list[str]
    enabled_by: dict[str, str]
    files: dict[str, DeployedFile]
    # What its receipt leaves open on a GPU. None if it was launched on one.
    unproven: str | None


def require_version(session: Session, version: str) -> None:
    if session.install.version != version:
        raise Refusal(
            f"it has SGLang {session.install.version}, and the snapshot is of {version}",
            f"nothing was changed. `patchkit upgrade --to {session.name}` moves the snapshot to "
            f"the host's release; or install {version} on the host.",
        )


def is_same_base(standing: Standing, release: Release) -> bool:
    return manifest.summary(standing.pristine) == release["base"]


def check_base(
    session: Session, standing: Standing, release: Release, base: Manifest | None, force: bool
) -> None:
    """`base` need be given only if its summary is not the host's."""
    require_version(session, release["version"])
    touched = {*release["files"], *standing.files}
    strays = {path: kind for path, kind in standing.drift().items() if path not in touched}
    if not is_same_base(standing, release):
        if base is None:
            raise Refusal("its SGLang changed while this push began", "push again.")
        base = manifest.portable(base)
        undone = manifest.overlaid(standing.found, standing.side("original"))
        unlike = manifest.differences(base, undone)
        strays = {path: kind for path, kind in unlike.items() if path not in touched}
        if standing.install.record:
            # A snapshot taken --as-is differs from RECORD, and still agrees with the files.
            other = unlike.keys() & manifest.differences(base, standing.pristine).keys()
            if other and (not force or other & touched):
                raise Refusal(
                    f"it has another build of SGLang {release['version']} than the snapshot; "
                    f"these files differ\n{indent(sorted(other), 10)}",
                    f"nothing was changed. `patchkit upgrade --to {session.name}` takes the "
                    "host's build as the base.",
                )
    if strays:
        listed = indent((f"{kind}: {path}" for path, kind in strays.items()), 10)
        session.warn(f"these differ from the verified tree, and stay as they are\n{listed}")


def check_series(session: Session, standing: Standing, release: Release) -> None:
    """A fix that a colleague adopted and pushed is no drift, and would go without a word."""
    if not (current := standing.current):
        return
    if lacking := [name for name in current["series"] if name not in release["series"]]:
        session.warn(
            f"this tree takes off {', '.join(lacking)}, which {current['by']} deployed at "
            f"{current['when']}; `patchkit rollback {session.name}` brings that back"
        )


def check_receipt(session: Session, release: Release, required: bool) -> None:
    if not release["unproven"] or not release["files"]:
        return
    command = f"patchkit verify --launch --on {session.name}"
    if required:
        raise Refusal(
            "it requires a GPU receipt, and this tree has none",
            f"nothing was changed. Run `{command}`.",
        )
    if shutil.which("nvidia-smi") or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
        session.warn(f"it has a GPU, and {release['unproven']}\n  To show that, run: {command}")
