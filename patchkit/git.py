"""Run git so that the user's configuration, and any repository around it, cannot affect it."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

from patchkit.errors import PatchkitError


def sealed_environment() -> dict[str, str]:
    """An environment for git without HOME, so that it finds none of the user's configuration."""
    return {
        "PATH": os.environ.get("PATH", os.defpath),
        "LC_ALL": "C",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "GIT_LITERAL_PATHSPECS": "1",
    }


def run_git(folder: Path, *arguments: str, stdin: bytes = b"", ok: tuple[int, ...] = (0,)) -> bytes:
    """Run git in a scratch `folder`, which is also its repository if it needs one."""
    environment = sealed_environment() | {"GIT_DIR": str(folder)}
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, input=stdin, capture_output=True
        )
    except FileNotFoundError:
        raise PatchkitError("git is not installed", "install it: patchkit needs it.") from None
    if done.returncode not in ok:
        raise PatchkitError(
            f"git failed in {folder}: {done.stderr.decode(errors='replace').strip()}",
            "check the free space there, or set TMPDIR to another folder.",
        )
    return done.stdout


def fast_import_path(path: str) -> bytes:
    """Quote a path for `git fast-import`."""
    return b'"%s"' % re.sub(rb'["\\\n]', lambda match: b"\\%03o" % match[0][0], os.fsencode(path))
