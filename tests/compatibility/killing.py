"""Run by `record.py` with a release's patchkit: keep what a command leaves when it is killed.

    python killing.py WORKSPACE OUTPUT_PREFIX WORDS...

The command dies before each change that it makes. Of the states that would be recovered in the
same way, the last is kept, as OUTPUT_PREFIX-NUMBER.
"""

import importlib
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from patchkit.cli.main import main

WRITING_GIT = {"fast-import", "update-ref", "symbolic-ref", "read-tree", "update-index"}
MARKS = (
    *("snapshot/.previous", "snapshot/tree", "snapshot/tree/.git/refs/tags/pending"),
    *(
        ".patchkit/undo/log",
        ".patchkit/upgrade-attempt.json",
        "patches/fixes/diffs/not-old-2.0.diff",
    ),
)


def is_killed_at(number, words):
    if (child := os.fork()) == 0:
        os.setsid()
        changes = itertools.count(1)

        def hook(event, arguments):
            runs_git = event == "subprocess.Popen" and WRITING_GIT & set(map(str, arguments[1]))
            is_change = runs_git or event in ("os.rename", "shutil.rmtree", "shutil.copytree")
            if is_change and next(changes) == number:
                os.killpg(0, signal.SIGKILL)

        sys.addaudithook(hook)
        try:
            main(words)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def kind_of_state(root):
    def read(path):
        return (root / path).read_text() if (root / path).exists() else "{}"

    journal = json.loads(read(".patchkit/upgrade/state.json"))
    locks = ("snapshot/lock.toml", "snapshot/tree/.git/patchkit/lock.toml")
    return (
        *((root / mark).exists() for mark in MARKS),
        *('version = "2.0"' in read(lock) for lock in locks),
        *(bool(journal.get(key)) for key in ("stopped_at", "manifests")),
        journal.get("phase"),
    )


if __name__ == "__main__":
    workspace, prefix, *words = sys.argv[1:]
    importlib.import_module("libcst"), importlib.import_module("patchkit.snapshot")  # Once only.
    attempt, kept = Path(f"{prefix}-attempt"), {}
    for number in itertools.count(1):
        shutil.copytree(workspace, attempt, symlinks=True)
        if not is_killed_at(number, ["-C", str(attempt), *words]):
            break
        target = kept.setdefault(kind_of_state(attempt), f"{prefix}-{len(kept)}")
        shutil.rmtree(target, ignore_errors=True)
        attempt.rename(target)
    shutil.rmtree(attempt)
