"""Run git in the snapshot, unaffected by the user's config, hooks or a repository around it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from patchkit.errors import PatchkitError
from patchkit.git import sealed_environment

if shutil.which("git") is None:  # GitPython would say so with a traceback.
    raise PatchkitError("git is not installed", "install it: patchkit keeps the snapshot in git.")

import git

OLDEST_GIT = (2, 25)
OWN = Path(".git", "patchkit")
"""Where a tree keeps the description of its base, and the package's dist-info files."""

# Format 0 means SHA-1 and refs in files, whatever the defaults of the git that is installed.
_CONFIG = """\
[core]
\trepositoryformatversion = 0
\tbare = false
\tfilemode = true
\tautocrlf = false
\thooksPath = /dev/null
\texcludesFile = /dev/null
\tattributesFile = /dev/null
\tfsmonitor = false
[pack]
\tcompression = 0
[checkout]
\tworkers = 0
[gc]
\tauto = 0
"""
# This file outranks every .gitattributes that the package ships.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding\n"
# What Python, editors and tools leave beside a file. git need not even list these.
_LEFTOVERS = (
    *("__pycache__/", ".mypy_cache/", ".ruff_cache/", ".pytest_cache/", ".ipynb_checkpoints/"),
    *("*~", ".*.sw?", ".#*", "\\#*#", ".DS_Store", ".idea/", ".vscode/"),
)


class SealedGit(git.Git):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.folder = root / ".git"
        # GitPython can add to the environment but not empty it, so `env -i` does.
        places = {"GIT_DIR": str(self.folder), "GIT_WORK_TREE": str(root)}
        variables = sealed_environment() | places
        self._prefix = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]

    @classmethod
    def create(cls, root: Path) -> SealedGit:
        """Write an empty repository directly: what `git init` makes depends on its version."""
        repository = cls(root)
        for name in ("objects/pack", "refs/heads", "refs/tags", "info"):
            (repository.folder / name).mkdir(parents=True)
        (repository.folder / "HEAD").write_text("ref: refs/heads/main\n")
        (repository.folder / "config").write_text(_CONFIG)
        (repository.folder / "info" / "attributes").write_text(_ATTRIBUTES)
        (repository.folder / "info" / "exclude").write_text("\n".join([*_LEFTOVERS, ""]))
        said = repository.line("version")
        if tuple(map(int, re.findall(r"\d+", said)[:2])) < OLDEST_GIT:
            oldest = ".".join(map(str, OLDEST_GIT))
            raise PatchkitError(f"{said} is too old", f"install git {oldest} or later.")
        return repository

    def execute(self, command: Any, *args: Any, **kwargs: Any) -> Any:
        return super().execute([*self._prefix, *command], *args, **kwargs)

    def run(self, *arguments: str) -> bytes:
        status, output, errors = self.execute(
            ["git", *arguments],
            with_extended_output=True,
            with_exceptions=False,
            stdout_as_string=False,
            strip_newline_in_stdout=False,
        )
        if status:
            raise self._failure(arguments[0], errors)
        return output

    def line(self, *arguments: str) -> str:
        """A command's output as text, without its last newline."""
        return self.run(*arguments).decode(errors="replace").rstrip("\n")

    def has(self, name: str) -> bool:
        """Whether the repository holds that object."""
        with suppress(PatchkitError):
            self.run("cat-file", "-e", name)
            return True
        return False

    def set_tags(self, ids: dict[str, str]) -> None:
        with self.feeding("update-ref", "--stdin") as commands:
            for name, target in ids.items():
                commands.write(f"update refs/tags/{name} {target}\n".encode())

    def remove_stale_locks(self) -> None:
        """Clear what a killed git left in the way. Call it only with the workspace locked."""
        for pattern in ("*.lock", "refs/**/*.lock", "logs/**/*.lock", "objects/pack/tmp_*"):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)
        for path in self.folder.glob("objects/pack/*.keep"):
            if path.read_bytes() in (b"", b"fast-import"):
                path.unlink()

    def names(self, command: str, *arguments: str) -> list[str]:
        """Run a git command with -z, and return the names that it prints."""
        return os.fsdecode(self.run(command, "-z", *arguments)).split("\0")[:-1]

    def blob(self, name: str) -> bytes:
        try:
            return self.get_object_data(name)[3]
        except ValueError as error:
            raise self._failure("cat-file", str(error)) from error

    @contextmanager
    def feeding(self, *arguments: str) -> Iterator[IO[bytes]]:
        """Yield the standard input of a command, and wait for it on the way out."""
        handle = self.execute(["git", *arguments], istream=subprocess.PIPE, as_process=True)
        process = handle.proc
        try:
            with suppress(BrokenPipeError):  # git has ended, and says why below.
                yield process.stdin
            errors = process.communicate()[1]
        except BaseException:
            process.kill()
            process.communicate()
            raise
        if process.returncode:
            raise self._failure(arguments[0], errors.decode(errors="replace"))

    def _failure(self, command: str, errors: str) -> PatchkitError:
        return PatchkitError(
            f"git {command} failed in {self.folder.parent}: {errors.strip()}",
            "check the free space. If the snapshot is damaged, move snapshot/tree away and pull.",
        )
