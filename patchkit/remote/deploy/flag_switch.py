"""Switch a service's flags together with the files.

The drop-in and the package cannot change in one step, and a server does not start with a flag
that its files lack. So while the files switch, the service has flags that both trees accept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from patchkit.remote.service import systemd
from patchkit.remote.sglang.launch_command.command import flag_groups
from patchkit.remote.site import disk, manifest


class FlagChange(NamedTuple):
    """The text of one flag file before, during and after the switch. None is no file."""

    path: str
    is_drop_in: bool
    old: str | None
    between: str | None
    new: str | None


def flags_between(
    own: Sequence[str],
    old: Sequence[str],
    new: Sequence[str],
    is_rejected: Callable[[Sequence[str]], bool],
) -> list[str]:
    """The deployed flags that both trees accept. `is_rejected` tests one on the incoming tree.

    These are the `old` ones that it accepts. Where it rejects one of the service's `own` flags, the
    `new` flag that overrides that has to be there already.
    """
    kept = [group for group in flag_groups(old) if not is_rejected(group)]
    needed = {group[0] for group in flag_groups(own) if is_rejected(group)}
    needed -= {group[0] for group in kept}
    kept += [group for group in flag_groups(new) if group[0] in needed]
    return [word for group in kept for word in group]


def put(changes: Sequence[FlagChange], stage: Literal["old", "between", "new"]) -> None:
    """Write each file as it is at `stage`. Doing so again changes nothing."""
    for change in changes:
        path, text = Path(change.path), getattr(change, stage)
        disk.forget_partial(path)
        if text is None:
            disk.remove(path)
            disk.prune(path.parent, path.parent.parent)
        elif manifest.read(path) != (data := text.encode(errors="surrogateescape")):
            disk.write(path, data)
        disk.sync_folder(path.parent)
    # Even if no file changed now: an earlier try may have ended between writing and reloading.
    if any(change.is_drop_in for change in changes):
        systemd.reload()
