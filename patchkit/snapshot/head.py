"""Move the tree's branch and index without losing what the user committed or staged there."""

from contextlib import suppress

from patchkit import progress
from patchkit.errors import PatchkitError
from patchkit.git import COMMITTER
from patchkit.snapshot.repository import Repository

_MAIN = "refs/heads/main"


def keep_staged(git: Repository) -> None:
    """Save staged content that exists nowhere else to a branch, before the index is reset."""
    with suppress(PatchkitError):  # HEAD has no commit, or a merge is unresolved.
        staged = set(git.names("diff-index", "--cached", "--name-only", "--diff-filter=AM", "HEAD"))
        if staged and staged & set(git.names("diff-files", "--name-only")):
            author = ("-c", "user.name=patchkit", "-c", "user.email=patchkit@localhost")
            tree = git.line("write-tree")
            commit = git.line(*author, "commit-tree", "-p", "HEAD", "-m", "Staged changes", tree)
            _keep(git, commit, "the changes that you staged")


def check_out_applied(git: Repository) -> None:
    """Point `main`, HEAD and the index at the tag `applied`. No working file is written."""
    head = (git.folder / "HEAD").read_text(errors="replace").strip()
    detached = [] if head.startswith("ref:") else [head]
    tips = git.line("log", "--no-walk", "--ignore-missing", "--format=%H %cn", _MAIN, *detached)
    for commit, _, committer in (tip.partition(" ") for tip in tips.splitlines()):
        if committer != COMMITTER:
            _keep(git, commit, "your commits")
    git.run("update-ref", _MAIN, "refs/tags/applied^{commit}")
    if head != f"ref: {_MAIN}":
        git.run("symbolic-ref", "HEAD", _MAIN)
        progress.warn("snapshot/tree is on the branch main again; your branches are unchanged")
    git.run("read-tree", "--reset", _MAIN)
    git.run("update-index", "-q", "--refresh")  # Or every later command would hash these files.


def _keep(git: Repository, commit: str, what: str) -> None:
    branch = f"kept-{commit[:8]}"
    git.run("update-ref", f"refs/heads/{branch}", commit)
    progress.warn(f"{what} in snapshot/tree are kept on its branch {branch}")
