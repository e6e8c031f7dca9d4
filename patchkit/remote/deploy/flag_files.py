"""Make the files that hold a deployment's flags two of its files, like any others."""

from collections.abc import Mapping, Sequence

from patchkit.errors import Refused
from patchkit.remote.deploy.package_state import PackageState
from patchkit.remote.deploy.plan import Contents, FileChange
from patchkit.remote.deploy.store import Content, DeployedFile, Deployment, hash_of
from patchkit.remote.service import flag_hook
from patchkit.remote.service.flag_hook import FLAGS, INIT
from patchkit.remote.service.settings import Service
from patchkit.remote.site import manifest
from patchkit.remote.site.disk import Rights


def added_to(
    deployment: Deployment,
    state: PackageState,
    services: Sequence[Service],
    sent: Mapping[str, bytes],
) -> tuple[Deployment, dict[str, bytes]]:
    """The deployment with both files up to date, and `sent` with their contents."""
    contents = dict(sent)
    if not deployment["flags"]:
        return deployment, contents

    def stored(data: bytes) -> Content:
        contents[manifest.sha256(data)] = data
        return Content(sha256=manifest.sha256(data), executable=False)

    stored(flag_hook.without_hook(manifest.read(state.site.file(INIT)) or b""))
    init = deployment["files"].get(INIT) or _untouched_init(state)
    text = Contents(state, contents).find(INIT, hash_of(init["new"]) or "")
    if text is None:
        raise Refused(
            f"{INIT} was changed by hand, and `flags` need a line in it",
            "nothing was changed. Make the edit a step with `patchkit adopt`, or undo it.",
        )
    made = flag_hook.files_for(state.install, deployment["flags"], services, text)
    files = dict(deployment["files"])
    files[INIT] = {**init, "new": stored(made[INIT])}
    files[FLAGS] = DeployedFile(new=stored(made[FLAGS]), original=None, rights=None)
    return {**deployment, "files": files}, contents


def of_code(state: PackageState, changes: Sequence[FileChange]) -> list[FileChange]:
    """The changes that do more than switch flags."""
    hookless = flag_hook.without_hook
    init = hookless(manifest.read(state.site.file(INIT)) or b"")
    return [
        change
        for change in changes
        if change.path != FLAGS and (change.path != INIT or hookless(change.data or b"") != init)
    ]


def _untouched_init(state: PackageState) -> DeployedFile:
    if known := state.files.get(INIT):
        return {**known, "new": known["original"]}
    original = Content(sha256=state.pristine.get(INIT, ""), executable=False)
    return DeployedFile(new=original, original=original, rights=[*Rights.of(state.site.file(INIT))])
