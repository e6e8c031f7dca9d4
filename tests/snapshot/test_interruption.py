"""Kill a command before each of its renames and git calls, and look at what the next one finds."""

import itertools
import os
import shutil
import signal
import sys

import pytest

from patchkit.errors import Refused
from patchkit.snapshot import Lock, Snapshot, exclusive
from patchkit.workflows.apply import apply
from patchkit.workflows.pull import pull
from tests.support import small


def killed_at(number, action):
    """Run `action` in a child that dies at its `number`th operation. False if it got to the end."""
    if (child := os.fork()) == 0:
        operations = itertools.count(1)

        def hook(event, _):
            if event in ("os.rename", "subprocess.Popen") and next(operations) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def state(patchkit):
    snapshot = Snapshot.open(patchkit.workspace)
    assert snapshot.edits() == {}
    assert snapshot.has_base_of(Lock.read(patchkit.workspace.snapshot))
    return snapshot.lock, snapshot.applied(), small.read(patchkit.package)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["pull", "apply"])
def test_a_killed_command_leaves_the_old_snapshot_or_the_new(pulled, tmp_path, command):
    small.three_kinds(pulled.root)
    newer = small.source(tmp_path / "newer", {"version.py": '__version__ = "2"\n'})
    action = {
        "pull": lambda: pull(pulled.workspace, str(newer)),
        "apply": lambda: apply(pulled.workspace, ["toy"]),
    }[command]
    old, seen = state(pulled), []
    shutil.copytree(pulled.workspace.snapshot, tmp_path / "kept")
    for number in itertools.count(1):
        if not killed_at(number, action):
            break
        seen.append(state(pulled))
        shutil.rmtree(pulled.workspace.snapshot)
        shutil.copytree(tmp_path / "kept", pulled.workspace.snapshot)
    new = state(pulled)
    assert old != new and old in seen
    assert all(found in (old, new) for found in seen)


def test_a_failed_write_puts_every_file_back(pulled, monkeypatch):
    small.three_kinds(pulled.root)
    old, replace = state(pulled), os.replace

    def full_disk(source, target):
        if str(target).endswith("server_args.py"):
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(OSError, match="No space"):
        apply(pulled.workspace, ["toy"])
    assert state(pulled) == old


def test_a_second_command_is_refused_while_one_changes_the_snapshot(pulled):
    with exclusive(pulled.workspace):
        assert "another patchkit command" in pulled("unapply", status=Refused.exit_status).stderr
