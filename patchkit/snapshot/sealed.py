"""git, sealed from the user's config, hooks, attributes and any repository around it."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from patchkit.errors import PatchkitError

if shutil.which("git") is None:  # GitPython would say so with a traceback.
    raise PatchkitError("git is not installed", "install it: patchkit keeps the snapshot in git.")

import git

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
# What Python, editors and tools drop beside a file. None of it counts as an edit.
_LEFTOVERS = (
    *("__pycache__/", ".mypy_cache/", ".ruff_cache/", ".pytest_cache/", ".ipynb_checkpoints/"),
    *("*~", ".*.sw?", ".#*", "\\#*#", ".DS_Store", ".idea/", ".vscode/"),
)


class SealedGit(git.Git):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.folder = root / ".git"
        # GitPython can add to the environment but not empty it, so `env -i` does.
        self._prefix = [
            *("env", "-i", f"PATH={os.environ.get('PATH', os.defpath)}", "LC_ALL=C"),
            *("GIT_CONFIG_NOSYSTEM=1", "GIT_ATTR_NOSYSTEM=1", "GIT_LITERAL_PATHSPECS=1"),
            *(f"GIT_DIR={self.folder}", f"GIT_WORK_TREE={root}"),
        ]

    @classmethod
    def create(cls, root: Path) -> SealedGit:
        repository = cls(root)
        repository.run("init", "--quiet", "--template=", "--initial-branch=main")
        (repository.folder / "info").mkdir()
        (repository.folder / "config").write_text(_CONFIG)
        (repository.folder / "info" / "attributes").write_text(_ATTRIBUTES)
        (repository.folder / "info" / "exclude").write_text("\n".join([*_LEFTOVERS, ""]))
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

    def names(self, command: str, *arguments: str) -> list[str]:
        """The entries that a command lists."""
        output = self.run(command, "-z", *arguments)
        return [os.fsdecode(name) for name in output.split(b"\0") if name]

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
