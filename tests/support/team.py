"""Workspaces in git, as a team keeps them."""

import subprocess

from patchkit.workflows.new import new
from patchkit.workflows.save import save
from tests.support import small
from tests.support.cli import Patchkit

ARGS = "srt/server_args.py"


def git(folder, *arguments, check=True):
    """git as a user runs it. Returns its output."""
    user = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    done = subprocess.run(["git", *user, *arguments], cwd=folder, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout.strip()


def commit(patchkit):
    if not (patchkit.root / ".git").exists():
        git(patchkit.root, "init", "-q")
        git(patchkit.root, "symbolic-ref", "HEAD", "refs/heads/main")
    git(patchkit.root, "add", "-A")
    git(patchkit.root, "commit", "-qm", "Work", "--allow-empty")


def clone(patchkit, folder):
    git(patchkit.root, "clone", "-q", ".", folder)
    return Patchkit(folder)


def save_edit(patchkit, step, old, new_text, *, path=ARGS, series="mine"):
    if not (patchkit.root / "patches" / series).exists():
        new(patchkit.workspace, series, requires=(), codemod=None, check=False)
    small.edit(patchkit.package / path, old, new_text)
    return save(patchkit.workspace, series, step=step, why=f"For {step}.")
